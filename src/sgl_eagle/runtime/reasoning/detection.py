"""Correct SGLang's choice of parsers by what the chat template really renders.

SGLang matches the template's source and the vocabulary, which a family's thinking and
non-thinking models share. Their prompts differ.
"""

import contextlib
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from sgl_eagle.common.think_tags import ANY_TAG, CLOSE, OPEN, THINK_PARSERS

# As a tokenizer's apply_chat_template: messages and the template's variables in, the prompt out.
Render = Callable[..., str]

_DEEPSEEK = "<｜Assistant｜>"
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": "Because."}
_ON = {"thinking": True, "enable_thinking": True, "thinking_mode": "enabled"}
_OFF = {"thinking": False, "enable_thinking": False, "thinking_mode": "disabled"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Measures.",
        "parameters": {"type": "object", "properties": {"depth": {"type": "string"}}},
    },
}
# How a call to `_TOOL` is written, for the formats that SGLang's rules miss or mix up.
_CALLS = {
    "deepseekv3": r"<｜tool▁call▁begin｜>function<｜tool▁sep｜>probe",
    "deepseekv31": r"<｜tool▁call▁begin｜>probe<｜tool▁sep｜>",
    "deepseekv32": r'<｜DSML｜function_calls>\s*<｜DSML｜invoke name="probe"',
    "glm": r"<tool_call>probe\n<arg_key>",
    "glm47": r"<tool_call>probe<arg_key>",
    "qwen": r'<tool_call>\n\{"name": "probe"',
}


class ParserChoice(NamedTuple):
    parser: str | None
    reason: str


def _prompt(render: Render, messages: list[Any], **variables: Any) -> str:
    """The rendered prompt, or '' if the template fails. A Jinja template can raise anything."""
    with contextlib.suppress(Exception):
        return render(messages, add_generation_prompt=True, **variables)
    return ""


def choose_reasoning_parser(
    render: Render, source: str, guess: str | None, has_switch: bool = False
) -> ParserChoice:
    """`guess` is SGLang's choice, and `has_switch` whether it knows the template's switch."""
    default, on, off = (_prompt(render, [_QUESTION], **switch) for switch in ({}, _ON, _OFF))
    # The earlier turn has no reasoning. A template that gives it tags anyway expects them always.
    history = _prompt(render, [_QUESTION, _ANSWER, _QUESTION])
    if not default:
        return ParserChoice(
            guess, "SGLang's rules decide, as the chat template refused a trial prompt"
        )

    tag = ANY_TAG.search(default + on + off + history)
    parser = guess
    # deepseek-r1 is also SGLang's name for any template with think tags that it cannot place.
    if guess in (None, "deepseek-r1") and tag and tag[0] in (OPEN, CLOSE):
        if _DEEPSEEK in default and _prompt(render, [_QUESTION], thinking=True) != default:
            parser = "deepseek-v3"
        elif "<|im_start|>" in default and "<tool_call>" in source:
            parser = "qwen3"
        else:
            parser = "deepseek-r1"
    if default.rstrip().endswith(OPEN):
        return ParserChoice(parser, "the prompt opens a think block")
    if on.rstrip().endswith(OPEN):
        return ParserChoice(parser, "the prompt opens a think block when thinking is switched on")
    if tag and parser is None:
        return ParserChoice(None, f"the chat template writes {tag[0]}, but no rule knows the model")
    if tag:
        return ParserChoice(parser, f"the chat template writes {tag[0]}, so the model may think")
    if _DEEPSEEK in default and CLOSE in source:
        return ParserChoice(
            "deepseek-r1", "the chat template cuts thinking from earlier turns, as R1's"
        )
    if guess is None:
        return ParserChoice(None, "the chat template shows no thinking")
    if has_switch and (guess not in THINK_PARSERS or on != off):
        return ParserChoice(guess, "the chat template has a thinking switch")
    return ParserChoice(
        None, f"the chat template resembles {guess}, but its prompts show no thinking"
    )


def _rendered_calls(render: Render) -> str:
    """A turn with a tool call, in every shape that some template insists on."""
    prompts = []
    for arguments, content, tools in itertools.product(
        ({"depth": "1"}, '{"depth": "1"}'), ("", None), ([_TOOL], None)
    ):
        function = {"name": "probe", "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        turn = {"role": "assistant", "content": content, "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Deep."}
        prompts.append(_prompt(render, [_QUESTION, turn, result], tools=tools))
    return "".join(prompts)


def choose_tool_call_parser(render: Render, guess: str | None) -> ParserChoice:
    if guess is None or guess in _CALLS:
        calls = _rendered_calls(render)
        for parser, pattern in _CALLS.items():
            if re.search(pattern, calls):
                return ParserChoice(parser, "the chat template writes tool calls in that format")
    if guess is None:
        return ParserChoice(None, "the chat template shows no known tool-call format")
    return ParserChoice(guess, "SGLang's rules match the chat template")
