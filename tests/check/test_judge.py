"""The verdict on each way that reasoning goes wrong, and on servers that only look wrong."""

import pytest

from sgl_eagle.check.evidence import Evidence, Exchange, ServedModel
from sgl_eagle.check.judge import judge
from sgl_eagle.client.metrics import SpeculationState
from sgl_eagle.client.replies import OUT_OF_TIME, DraftCounts, Reply

BOTH = ("reasoning", "reasoning_content")
OPEN = "<|im_assistant|>assistant<|im_middle|><think>"
CLOSED = OPEN + "</think>"


def reply(content, reasoning="", finish="stop", fields=BOTH, ids=()):
    return Reply(content, dict.fromkeys(fields, reasoning) if reasoning else {}, finish, ids)


def verdict(*cases, model="m", engine="sglang", context=None, **facts):
    """A case is one reply that came both ways, or a streamed and a whole one."""
    exchanges = [Exchange("q", *(c if isinstance(c, tuple) else (c, c))) for c in cases]
    report = judge(Evidence("url", ServedModel(model, engine, context), exchanges, 100, **facts))
    assert all(report.checks[name].fix for name in report.failed)
    return report


def flagged(report):
    return {name: f.status for name, f in report.checks.items() if f.status in ("warn", "fail")}


def test_separated_reasoning_passes():
    report = verdict(reply("5", "Add them."), rendered=OPEN, parser="kimi_k2")
    assert flagged(report) == {}
    assert report.as_json()["ok"] is True
    assert report.as_json()["reasoning_fields"] == list(BOTH)
    assert report.as_text().endswith("\nurl passed")


@pytest.mark.parametrize("rendered", [None, CLOSED, "Use <think> tags.\nassistant:"])
@pytest.mark.parametrize("answer", ["5", "analysis shows that I think it is 5"])
def test_a_model_that_does_not_think_passes(rendered, answer):
    report = verdict(reply(answer), rendered=rendered)
    assert flagged(report) == {}
    assert "does not think" in report.checks["reasoning"].detail


@pytest.mark.parametrize(("field", "other"), [BOTH, BOTH[::-1]])
def test_one_field_passes_and_says_that_the_other_stays_empty(field, other):
    report = verdict(reply("5", "Add.", fields=[field]))
    assert flagged(report) == {"reasoning": "warn"}
    assert f"`{other}` stays empty" in report.checks["reasoning"].detail
    assert report.reasoning_fields == [field]


def test_two_fields_must_hold_the_same_text():
    assert verdict(Reply("5", dict(zip(BOTH, "ab", strict=True)))).failed == ["reasoning"]


@pytest.mark.parametrize(
    ("content", "finish", "kind"),
    [
        ("Add them.</think>5", "stop", "unbalanced </think>"),
        ("<think>Add them.</think>5", "stop", "leaked <think> </think>"),
        ("<think>Add them. 5", "stop", "unbalanced <think>"),
        ("<think>Add th", "length", "leaked <think>"),
        ("[THINK]Add.[/THINK]5", "stop", "leaked [THINK] [/THINK]"),
        ("<|channel|>analysis<|message|>Add.", "length", "leaked <|channel|> <|message|>"),
        ("analysisAdd them.assistantfinal5", "stop", "leaked analysis assistantfinal"),
        ("analysisThe user asks", OUT_OF_TIME, "leaked analysis"),
    ],
)
def test_thinking_in_content_fails(content, finish, kind):
    report = verdict(reply("5"), reply(content, finish=finish))
    assert report.failed == ["reasoning", "tags"]
    assert "thinking is in `content`" in report.checks["reasoning"].detail
    assert "--reasoning-parser" in report.checks["reasoning"].fix
    assert report.checks["tags"].detail.startswith(f"{kind} in `content`")


@pytest.mark.parametrize(
    ("facts", "flag"),
    [
        ({"model": "moonshotai/Kimi-K2.5"}, "--reasoning-parser kimi_k2."),
        ({"model": "qwen3-alias", "rendered": OPEN}, "--reasoning-parser kimi_k2."),
        ({"model": "DeepSeek-R1-0528-Qwen3-8B"}, "--reasoning-parser deepseek-r1."),
        ({"model": "DeepSeek-R1", "engine": "vllm"}, "--reasoning-parser deepseek_r1."),
        ({"model": "gpt-oss-20b", "engine": "vllm"}, "--reasoning-parser openai_gptoss."),
        ({"model": "GLM-4.7", "parser": "mistral"}, "glm45. It now uses mistral."),
        ({"model": "Qwen3", "parser": "qwen3"}, "chat template. It now uses qwen3."),
    ],
)
def test_the_fix_names_the_parser_as_this_server_spells_it(facts, flag):
    assert verdict(reply("r</think>a"), **facts).checks["reasoning"].fix.endswith(flag)


@pytest.mark.parametrize("finish", ["length", OUT_OF_TIME, "stop"])
def test_the_prompt_gives_away_thinking_that_shows_no_tag(finish):
    """It was cut off before its closing tag, or the tag is a special token and was skipped."""
    report = verdict(reply("The user wants", finish=finish), rendered=OPEN + "\n")
    assert "reasoning" in report.failed
    assert "--reasoning-parser kimi_k2" in report.checks["reasoning"].fix


def test_cut_off_text_with_no_prompt_to_go_by_never_passes():
    report = verdict(reply("The user wants", finish="length"))
    assert report.failed == ["truncation"]
    assert report.checks["reasoning"].status == "skip"


def test_a_model_may_close_its_think_block_at_once():
    assert flagged(verdict(reply("5"), rendered=OPEN, parser="kimi_k2")) == {"reasoning": "warn"}


@pytest.mark.parametrize("leaky", [reply("</think>5", "Add."), reply("5", "<think>Add.")])
def test_a_tag_that_the_parser_left_behind_fails(leaky):
    assert verdict(leaky).failed == ["tags"]


def test_a_parser_on_a_model_that_does_not_think_fails():
    report = verdict(reply("", "5"), rendered=CLOSED, parser="deepseek-r1")
    assert report.failed == ["answers"]
    assert report.checks["reasoning"].status == "skip"
    assert "deepseek-r1 takes the answer" in report.checks["answers"].fix
    assert "--reasoning-parser none" in report.checks["answers"].fix


def test_other_empty_answers_get_other_fixes():
    assert "never saw" in verdict(reply("", "Add. 5"), rendered=OPEN).checks["answers"].fix
    assert "stops at once" in verdict(reply("5"), reply("\n")).checks["answers"].fix


@pytest.mark.parametrize(
    ("finish", "context", "fix"),
    [
        ("length", None, "--max-tokens"),
        ("length", 200, "context"),
        (OUT_OF_TIME, None, "--timeout"),
    ],
)
def test_truncation_fails_only_when_no_reply_finished(finish, context, fix):
    cut = reply("", "Let me see", finish)
    report = verdict(cut, context=context)
    assert flagged(report) == {"truncation": "fail"}
    assert "while thinking" in report.checks["truncation"].detail
    assert fix in report.checks["truncation"].fix
    assert flagged(verdict(cut, reply("5", "Add."))) == {"truncation": "warn"}


def test_a_slow_server_is_compared_as_far_as_it_got():
    slow = (reply("", "Let me see now", OUT_OF_TIME), reply("", "Let me", "length"))
    late = (reply("5", "Add."), None)
    queued = (reply("", finish=OUT_OF_TIME), reply("", "So", "length"))
    assert flagged(verdict(slow, late, queued)) == {"truncation": "warn"}
    assert flagged(verdict(late, reply("5", "Add."))) == {"truncation": "warn"}


def test_white_space_around_the_think_block_is_no_difference():
    pair = (reply("\n\n5", "\nAdd.\n", ids=(1, 2)), reply("5", "Add.", ids=(1, 2)))
    assert flagged(verdict(pair)) == {}


@pytest.mark.parametrize("ids", [((), ()), ((1, 2), (1, 3))])
def test_other_tokens_on_the_second_run_are_no_failure(ids):
    pair = (reply("A color.", "Hm.", ids=ids[0]), reply("A colour.", "Hm.", ids=ids[1]))
    assert flagged(verdict(pair)) == {"streaming": "warn"}


def test_a_model_may_think_on_one_run_alone():
    pair = (reply("5"), reply("5", "Add."))
    assert flagged(verdict(pair, reply("7", "Add."))) == {"streaming": "warn"}


@pytest.mark.parametrize(
    ("streamed", "whole", "detail"),
    [
        (reply("a", "r", ids=(1, 2)), reply("a<", "r", ids=(1, 2)), "'a' streamed and 'a<' whole"),
        (reply("b", "ra"), reply("ab", "r"), "'ra' streamed and 'r' whole"),
        (reply("a", "r", fields=BOTH[1:]), reply("a", "r"), "`reasoning_content` streamed"),
        (reply("a"), reply("a", "r"), "no field streamed"),
    ],
    ids=["text lost", "split moved", "one field missing", "reasoning missing"],
)
def test_a_stream_that_is_parsed_differently_fails(streamed, whole, detail):
    report = verdict((streamed, whole))
    assert report.failed == ["streaming"]
    assert detail in report.checks["streaming"].detail


def test_an_unhealthy_or_aborting_server_fails():
    assert verdict(reply("5"), unhealthy="/health answered 503").failed == ["health"]
    assert verdict(reply("5"), reply("", finish="abort")).failed == ["health"]


@pytest.mark.parametrize(
    ("drafts", "length", "status"),
    [
        (DraftCounts(rounds=40, tokens=100, proposed=120, accepted=60), 2.5, "ok"),
        (DraftCounts(rounds=40, tokens=40, proposed=120, accepted=0), 1.0, "warn"),
        (DraftCounts(rounds=100, tokens=104, proposed=9, accepted=4), 1.04, "ok"),
        (DraftCounts(rounds=40, tokens=40), None, "skip"),
        (DraftCounts(), None, "skip"),
    ],
    ids=["good", "wrong drafter", "seldom drafted", "never drafted", "no drafter"],
)
def test_the_accept_length_is_reported_and_never_fails(drafts, length, status):
    report = verdict(reply("5"), drafts=drafts)
    assert (report.accept_length, report.checks["speculation"].status) == (length, status)
    assert not report.failed
    report = verdict(reply("5"), drafts=drafts, speculation=SpeculationState(True))
    assert (report.accept_length, report.checks["speculation"].status) == (length, "warn")
