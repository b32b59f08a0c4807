"""The patched SGLang's grammars and parsers, on text. Expected values are model-labelled."""

import json

import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string

from support.templates import tokenizer_for

# Each family's text before the calls, for one call, between two, and after them.
FORMATS = {
    "qwen": ("", '<tool_call>\n{"name":"NAME", "arguments":{"a": 1}}\n</tool_call>', "\n", ""),
    "mistral": ("", '[TOOL_CALLS]NAME[ARGS]{"a": 1}', "", ""),
    "llama3": ("", '<|python_tag|>{"name":"NAME", "arguments":{"a": 1}}', "", ""),
    "deepseekv31": (
        "<｜tool▁calls▁begin｜>",
        '<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{"a": 1}<｜tool▁call▁end｜>',
        "",
        "<｜tool▁calls▁end｜>",
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|>",
        '<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>',
        "",
        "<|tool_calls_section_end|>",
    ),
    "glm47": (
        "",
        "<tool_call>NAME<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
        "",
        "",
    ),
}
AS_JSON = ("[", '{"name": "NAME", "parameters": {"a": 1}}', ", ", "]")


def written(family, *names):
    start, call, between, end = FORMATS.get(family, AS_JSON)
    return start + between.join(call.replace("NAME", name) for name in names) + end


@pytest.fixture(scope="module")
def make(sglang):
    """A parser for the tools f and g, whose schemas give one name to two definitions."""
    tool = sglang("entrypoints.openai.protocol").Tool
    parser = sglang("function_call.function_call_parser").FunctionCallParser
    base = {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "required": ["a"]}
    tools = [
        tool(function={"name": name, "parameters": base | {"$defs": {"A": {"type": kind}}}})
        for name, kind in (("f", "integer"), ("g", "number"))
    ]
    tokenizer = tokenizer_for("")
    tokenizer.add_tokens(["[ARGS]"])
    return lambda family: parser(tools, family, tokenizer=tokenizer)


def accepted(constraint, texts):
    kind, value = constraint
    if kind == "json_schema":
        grammar = xgrammar.Grammar.from_json_schema(json.dumps(value))
    elif kind == "full_assistant_ebnf":
        grammar = xgrammar.Grammar.from_ebnf(value)
    else:
        grammar = xgrammar.Grammar.from_structural_tag(value)
    return [_is_grammar_accept_string(grammar, text) for text in texts]


@pytest.mark.parametrize("family", [*FORMATS, "glm"])
def test_a_named_tool_is_called_exactly_once(sglang, make, family):
    named = sglang("entrypoints.openai.protocol").ToolChoice(function={"name": "g"})
    texts = [written(family, "g"), written(family, "f"), written(family, "g", "g"), "No."]
    assert accepted(make(family).get_structure_constraint(named), texts) == [1, 0, 0, 0]


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_one_call_at_most(make, family, choice):
    parser, one = make(family), written(family, "f")
    constraint = parser.get_structure_constraint(choice, parallel_tool_calls=False)
    texts = [one, written(family, "f", "g"), "No."]
    assert accepted(constraint, texts) == [True, False, choice == "auto"]
    (call,) = parser.parse_non_stream(one)[1]
    assert (call.name, json.loads(call.parameters)) == ("f", {"a": 1})


def test_json_calls_may_be_several(make):
    constraint = make("glm").get_structure_constraint("required")
    assert accepted(constraint, [written("glm", "f", "g"), "[]"]) == [True, False]


@pytest.mark.parametrize("family", FORMATS)
def test_beside_a_schema_the_reply_is_calls_or_fits_it(make, family):
    from sgl_eagle.runtime.tools.grammars import calls_or_json, grammar_of_calls

    tag = calls_or_json(grammar_of_calls(make(family), True), {"const": 5}, None)
    texts = ["5", written(family, "f"), written(family, "f", "g"), "6", "No."]
    assert accepted(("structural_tag", tag), texts) == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("text", "content", "is_call"),
    [
        ('{"name": "Bob"}', None, False),
        (json.dumps({"story": "long " * 50}), None, False),
        ("int f() {\n return 'a': 1; } <|py", None, False),
        ('Call {"name": "f", "parameters": {"a": 1}}', None, False),
        ('{"name": "f", "parameters": {"a": 1}}', "", True),
        ('{"type": "function", "name": "f", "parameters": {"a": 1}}', "", True),
        ('So {x}.<|python_tag|>{"name": "f", "parameters": {"a": 1}}', "So {x}.", True),
    ],
)
def test_llamas_answers_are_kept_and_its_calls_read(make, text, content, is_call):
    expected = (text if content is None else content, 'f{"a": 1}' * is_call)

    def joined(steps):
        calls = [(call.name or "") + call.parameters for _, calls in steps for call in calls]
        return "".join(text for text, _ in steps), "".join(calls)

    assert joined([make("llama3").parse_non_stream(text)]) == expected
    for size in (1, 2, 5, len(text)):
        parser = make("llama3")
        steps = [parser.parse_stream_chunk(text[i : i + size]) for i in range(0, len(text), size)]
        assert joined([*steps, parser.parse_stream_end()]) == expected
