"""The patched SGLang's ReasoningParser, streamed and whole. Expected values are model-labelled."""

import functools
import itertools
import random
import re

import pytest

from sgl_eagle.common.think_tags import THINK_PARSERS
from sgl_eagle.runtime.reasoning.splitting import Phase

UNDECIDED, OPENED, THINKING, ANSWERING = Phase
TOOL_CALLS = {
    "kimi_k2": "<|tool_calls_section_begin|>",
    "glm45": "<tool_call>",
    "qwen3": "<tool_call>",
    "qwen3-thinking": "<tool_call>",
    "deepseek-r1": None,
    "deepseek-v3": "<｜tool▁calls▁begin｜>",
    "minimax": "<minimax:tool_call>",
}
TEXT = ["a", "b c", " ", "\n", "<", ">", "</", "<|", "é", "<thi", "</think", "<tool", " to"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>"
PYTHON = "<|channel|>analysis to=python code<|message|>print(1)<|call|>"


@pytest.fixture(scope="module")
def make(sglang):
    """Builds a parser as the chat handler does."""
    parsers, protocol = sglang("parser.reasoning_parser"), sglang("entrypoints.openai.protocol")

    def make(name, phase=None, stream_reasoning=True, prefix=None, **switches):
        messages = [{"role": "user", "content": "q"}]
        messages += [{"role": "assistant", "content": prefix}] * (prefix is not None)
        request = protocol.ChatCompletionRequest(
            model="m",
            messages=messages,
            chat_template_kwargs=switches,
            continue_final_message=prefix is not None,
        )
        request._reasoning_phase = phase
        # SGLang's guess is given as the opposite of the truth, which must win.
        wrong = not (phase and phase.in_block)
        return parsers.ReasoningParser(name, stream_reasoning, wrong, request)

    return make


def streamed(parser, chunks):
    steps = [*map(parser.parse_stream_chunk, chunks), parser.parse_stream_end()]
    return tuple(map("".join, zip(*steps, strict=True)))


def cut(text, points):
    return [text[a:b] for a, b in itertools.pairwise([0, *points, len(text)])]


def assert_splits(new_parser, text, expected):
    """Whole, a character at a time, and cut in two at every place."""
    assert new_parser().parse_non_stream(text) == expected
    for chunks in [text, *(cut(text, [point]) for point in range(len(text)))]:
        assert streamed(new_parser(), chunks) == expected, chunks


def random_chunks(rng, text):
    return cut(text, sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text)))))


@pytest.mark.parametrize("name", sorted(THINK_PARSERS))
@pytest.mark.parametrize(
    ("phase", "text", "reasoning", "content"),
    [
        (OPENED, "r</think>a<think>b", "r", "a<think>b"),
        (OPENED, "r<think>s</think>a", "r<think>s", "a"),
        (OPENED, "r</think>a</think>b", "r", "a</think>b"),
        (OPENED, "\n<think>r</think>a", "r", "a"),
        (OPENED, " r</thi", " r</thi", ""),
        (UNDECIDED, "a<think>b", "", "a<think>b"),
        (UNDECIDED, " \n<think>\nr\n</think>\n\na", "\nr\n", "\n\na"),
        (UNDECIDED, " <thin", "", " <thin"),
        (THINKING, "<think>r</think>a", "<think>r", "a"),
        (ANSWERING, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_tags_in_the_text(make, name, phase, text, reasoning, content):
    assert_splits(lambda: make(name, phase), text, (reasoning, content))


def by_the_rules(text, phase, tool_call):
    """The documented rules, as one pattern over the whole text."""
    opening = {UNDECIDED: r"\s*<think>", OPENED: r"(?:\s*<think>)?+", THINKING: ""}.get(phase)
    call = f"|(?={re.escape(tool_call)})" if tool_call else ""
    pattern = rf"{opening}(.*?)(?:</think>{call}|\Z)(.*)"
    match = opening is not None and re.fullmatch(pattern, text, re.DOTALL)
    return match.groups() if match else ("", text)


@pytest.mark.parametrize("name", sorted(THINK_PARSERS))
def test_any_text_cut_anywhere_splits_by_the_rules(make, name):
    rng = random.Random(name)
    pieces = [*TEXT, *["<think>", "</think>"] * 3, *filter(None, TOOL_CALLS.values())]
    for _ in range(1000):
        text, phase = "".join(rng.choices(pieces, k=rng.randint(0, 8))), rng.choice(list(Phase))
        expected = by_the_rules(text, phase, TOOL_CALLS[name])
        assert make(name, phase).parse_non_stream(text) == expected, (phase, text)
        chunks = random_chunks(rng, text)
        parser = make(name, phase, stream_reasoning=rng.random() < 0.7)
        assert streamed(parser, chunks) == expected, (phase, chunks)


def test_text_is_held_back_only_while_it_could_be_a_tag(make):
    parser = make("kimi_k2", OPENED)
    steps = [parser.parse_stream_chunk(chunk) for chunk in ("r <", "b", "</think>a<", "think>")]
    assert steps == [("r ", ""), ("<b", ""), ("", "a<"), ("", "think>")]


def test_without_stream_reasoning_the_reasoning_comes_in_one_piece(make):
    parser = make("qwen3", OPENED, stream_reasoning=False)
    steps = [parser.parse_stream_chunk(chunk) for chunk in ("r", "s", "</think>a")]
    assert steps == [("", ""), ("", ""), ("rs", "a")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("r", ("", "r")),
        ("r</think>", ("", "r")),
        ("r</think> ", ("", "r")),
        ("r</think>\n\n\t", ("", "r")),
        ("r</think>a", ("r", "a")),
        ("r</think>\n a ", ("r", "\n a ")),
    ],
)
def test_force_nonempty_content(make, text, expected):
    assert_splits(lambda: make("glm45", OPENED, False, force_nonempty_content=True), text, expected)
    eager = make("glm45", OPENED, force_nonempty_content=True)
    assert streamed(eager, text) == ("r", expected[1])


@pytest.mark.parametrize(
    ("parser", "start", "end"),
    [
        ("gpt-oss", ANALYSIS, NEXT + FINAL),
        ("nemotron_3", "<think>", "</think>"),
        ("mistral", "[THINK]", "[/THINK]"),
    ],
)
@pytest.mark.parametrize(("answer", "expected"), [(" ", ("", "r")), ("a", ("r", "a"))])
def test_white_space_is_no_answer_with_any_parser(make, parser, start, end, answer, expected):
    pieces = [start, "r", end, answer]
    new = functools.partial(make, parser, None, False, force_nonempty_content=True)
    assert new().parse_non_stream("".join(pieces)) == streamed(new(), pieces) == expected


def test_without_a_prompt_each_parser_keeps_its_own_default(sglang):
    parser = sglang("parser.reasoning_parser").ReasoningParser
    assert parser("deepseek-r1").parse_non_stream("r</think>a") == ("r", "a")
    assert parser("qwen3").parse_non_stream("a") == ("", "a")
    assert parser("gpt-oss").parse_non_stream("analysisrassistantfinala") == ("r", "a")


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{ANALYSIS}r{NEXT}{FINAL}a<|return|>", "r", "a"),
        (f"{ANALYSIS}r<{NEXT}{FINAL}a<", "r<", "a<"),
        (f"{FINAL}say <|channel|> and <|end|>", "", "say <|channel|> and <|end|>"),
        (f"{ANALYSIS}r<|en", "r<|en", ""),
        (f"{ANALYSIS}r{NEXT}{PYTHON}", "r", f"<|start|>assistant{PYTHON}"),
        (f"{ANALYSIS}r{NEXT}{CALL}", "r", f"<|start|>assistant{CALL}"),
        (CALL, "", f"<|start|>assistant{CALL}"),
        (f" to=f{ANALYSIS}x<|call|>", "", f"<|start|>assistant to=f{ANALYSIS}x<|call|>"),
        (f"{ANALYSIS}r{NEXT}<|channel|>commentary<|message|>a<|end|>", "r", "a"),
        (f'{ANALYSIS}r<|end|>{{"a": 1}}', "r", '{"a": 1}'),
        ("a", "", "a"),
    ],
)
def test_gpt_oss(make, text, reasoning, content):
    assert_splits(lambda: make("gpt-oss"), text, (reasoning, content))


@pytest.mark.parametrize(
    ("prefix", "expected"), [(f"{ANALYSIS}r<", ("x", "y")), (f"{FINAL}a", ("", f"x{NEXT}{FINAL}y"))]
)
def test_gpt_oss_continues_a_message(make, prefix, expected):
    assert_splits(lambda: make("gpt-oss", prefix=prefix), f"x{NEXT}{FINAL}y", expected)


def test_gpt_oss_streams_any_text_as_it_splits_it_whole(make):
    rng = random.Random(0)
    marks = [ANALYSIS, FINAL, NEXT, CALL, PYTHON, " to=f", "<|end|>", "<|message|>", "<|return|>"]
    for _ in range(3000):
        text = "".join(rng.choices([*TEXT, *marks], k=rng.randint(0, 8)))
        chunks = random_chunks(rng, text)
        parser = make("gpt-oss", stream_reasoning=rng.random() < 0.7)
        assert streamed(parser, chunks) == make("gpt-oss").parse_non_stream(text), chunks


def test_gpt_oss_loses_no_text(make):
    rng = random.Random(1)
    for _ in range(500):
        thought, answer = ("".join(rng.choices(TEXT, k=rng.randint(0, 6))) for _ in range(2))
        chunks = random_chunks(rng, f"{ANALYSIS}{thought}{NEXT}{FINAL}{answer}")
        assert streamed(make("gpt-oss"), chunks) == (thought, answer), chunks


def test_gpt_oss_calls_reach_sglangs_tool_call_parser(make, sglang):
    tool = sglang("entrypoints.openai.protocol").Tool(function={"name": "f"})
    calls = sglang("function_call.function_call_parser").FunctionCallParser
    for text in (CALL, f"{ANALYSIS}r{NEXT}{CALL}"):
        _, content = make("gpt-oss").parse_non_stream(text)
        assert [c.name for c in calls([tool], "gpt-oss").parse_non_stream(content)[1]] == ["f"]
        first, second = make("gpt-oss"), calls([tool], "gpt-oss")
        steps = [second.parse_stream_chunk(first.parse_stream_chunk(each)[1]) for each in text]
        assert [call.name for _, found in steps for call in found] == ["f"]
