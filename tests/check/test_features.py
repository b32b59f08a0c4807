"""The verdicts on a forced tool call and a JSON schema."""

import pytest

from sgl_eagle.check.evidence import Attempt, Evidence, Exchange, ServedModel
from sgl_eagle.check.features import TOOL
from sgl_eagle.check.judge import judge
from sgl_eagle.client.http import RequestError
from sgl_eagle.client.replies import OUT_OF_TIME, Reply, read_calls

THOUGHT = {"reasoning": "Hm."}
CALL = TOOL, {"city": "Paris"}
JSON = '{"city": "Paris"}'
RIGHT = {
    "tools": {"reply": Reply("", THOUGHT, "tool_calls"), "calls": [CALL]},
    "schema": {"reply": Reply(f"\n{JSON}", THOUGHT)},
}


def verdict(feature, whole, streamed=None, engine="sglang", **facts):
    attempts = [Attempt(feature, True, **(streamed or whole)), Attempt(feature, False, **whole)]
    attempts += [Attempt(name, True, **RIGHT[name]) for name in RIGHT if name != feature]
    exchanges = [Exchange("q", Reply("5"), Reply("5"))]
    served = ServedModel("m", engine)
    report = judge(Evidence("url", served, exchanges, 100, attempts=attempts, **facts))
    assert report.as_json()["ok"], "neither feature changes the exit status"
    assert all(report.checks[name].status == "ok" for name in RIGHT if name != feature)
    return report.checks[feature]


@pytest.mark.parametrize("feature", RIGHT)
def test_thinking_may_come_first(feature):
    found = verdict(feature, RIGHT[feature])
    assert found.status == "ok" and found.detail.endswith("streamed and whole")


@pytest.mark.parametrize(
    ("feature", "reply", "calls", "detail", "fix"),
    [
        ("tools", Reply(f'[{{"name": "{TOOL}"}}]'), [], "raw JSON in", "--tool-call-parser"),
        ("tools", Reply(f"<tool_call>{TOOL}</tool_call>"), [], "raw text in", "--tool-call-parser"),
        ("tools", Reply("Paris."), [], "`tool_choice` was ignored", "pass on `tool_choice`"),
        ("tools", Reply("", {"reasoning": JSON}), [], "all the text is reasoning", "tool parsers"),
        ("tools", Reply(), [("other", CALL[1])], "names 'other'", "--grammar-backend"),
        ("tools", Reply(), [CALL, (TOOL, '{"city"')], "break its schema", "--grammar-backend"),
        ("tools", Reply(), [(TOOL, {"city": "Oslo"})], "break its schema", "--grammar-backend"),
        ("schema", Reply("Paris."), [], "breaks its JSON schema", "pass on `response_format`"),
        ("schema", Reply(f"```json\n{JSON}\n```"), [], "breaks", "--grammar-backend"),
        ("schema", Reply('{"city": "Paris", "n": 1}'), [], "breaks", "--grammar-backend"),
        ("schema", Reply(f"Hm.</think>{JSON}"), [], "thinking is in `content`", "reasoning parser"),
        ("schema", Reply("", {"reasoning": JSON}), [], "all the text is reasoning", "reasoning"),
        ("schema", Reply(JSON, finish="abort"), [], "finish reason 'abort'", "log"),
    ],
)
def test_a_wrong_reply_is_named_with_its_fix(feature, reply, calls, detail, fix):
    wrong = {"reply": reply, "calls": calls}
    for ways, whole in (("streamed and whole, ", wrong), ("streamed, ", RIGHT[feature])):
        found = verdict(feature, whole, wrong)
        assert found.status == "warn" and found.detail.startswith(ways)
        assert detail in found.detail and fix in found.fix


def test_the_fix_fits_the_server():
    raw = {"reply": Reply(JSON)}
    assert verdict("tools", raw, tool_parser="mistral").fix.endswith("It now uses mistral.")
    assert "--jinja" in verdict("tools", raw, engine="llamacpp").fix


@pytest.mark.parametrize("feature", RIGHT)
@pytest.mark.parametrize(("status", "word"), [(400, "refused"), (500, "broke"), (None, "broke")])
def test_an_error_is_quoted(feature, status, word):
    found = verdict(feature, {"error": RequestError("no grammar", status)})
    assert found.status == "warn" and found.detail.endswith(f"{word}: no grammar")


@pytest.mark.parametrize("feature", RIGHT)
@pytest.mark.parametrize(
    ("finish", "fix"), [("length", "--max-tokens"), (OUT_OF_TIME, "--timeout")]
)
def test_a_reply_that_was_cut_off_is_no_fault(feature, finish, fix):
    cut = {"reply": Reply('{"ci', THOUGHT, finish), "calls": [(TOOL, '{"ci')]}
    found = verdict(feature, cut)
    assert (found.status, found.fix) == ("skip", f"Raise {fix}.")
    assert verdict(feature, cut, RIGHT[feature]).detail.endswith(", streamed")


def test_endless_white_space_is_not_blamed_on_the_limit():
    found = verdict("schema", {"reply": Reply("{" + " \n" * 50, finish="length")})
    assert found.status == "warn" and "--constrained-json-disable-any-whitespace" in found.fix


def test_calls_are_read_whole_and_from_pieces():
    call = {"function": {"name": TOOL, "arguments": JSON}}
    assert read_calls([{"choices": [{"message": {"tool_calls": [call] * 2}}]}], False) == [CALL] * 2
    pieces = [{"name": TOOL}, {"arguments": JSON[:4]}, {"arguments": JSON[4:]}]
    deltas = [{"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces]
    events = [{"choices": [{"delta": delta}]} for delta in [*deltas, {"tool_calls": None}]]
    assert read_calls([*events, {"choices": []}], True) == [CALL]
