"""Choose the tool-call parser that reads back the call that the chat template itself writes."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from sgl_eagle.common.think_tags import HARMONY_PARSER
from sgl_eagle.runtime.reasoning.detection import (
    ANSWER,
    QUESTION,
    ParserChoice,
    Render,
    trial_prompt,
)

# A name in, and SGLang's FunctionCallParser for TOOL out.
MakeParser = Callable[[str], Any]

_NAME = "probe"
_PLACE = "North Sea"
_ARGUMENTS = {"place": _PLACE, "depth": 12}
TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Measures.",
        "parameters": {
            "type": "object",
            "properties": {
                "place": {"type": "string", "description": "Where."},
                "depth": {"type": "integer", "description": "How deep."},
            },
            "required": list(_ARGUMENTS),
        },
    },
}
# Later families borrowed these formats, so several parsers read each. glm47 reads glm's too.
_ORIGINALS = ("glm", "glm47", "qwen", "qwen3_coder")
# The prompt's `<think>` and the turn's `<tool_call>` start alike.
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


def _written_calls(render: Render) -> dict[str, str]:
    """What a model would generate to call TOOL, and the conversation that it is cut from.

    The call is given in every shape that some template insists on.
    """
    calls = {}
    for tools in ([TOOL], None):
        prompt = trial_prompt(render, [QUESTION], tools=tools)
        finished = {"tools": tools, "add_generation_prompt": False}
        answered = trial_prompt(render, [QUESTION, ANSWER], **finished)
        end_of_turn = answered.partition(ANSWER["content"])[2]
        # Kimi's id holds the tool's name, and Mistral's has nine letters or digits.
        for arguments, content, call_id in itertools.product(
            (_ARGUMENTS, json.dumps(_ARGUMENTS)), ("", None), (f"functions.{_NAME}:0", "call00001")
        ):
            function = {"name": _NAME, "arguments": arguments}
            call = {"id": call_id, "type": "function", "function": function}
            turn = {"role": "assistant", "content": content, "tool_calls": [call]}
            conversation = trial_prompt(render, [QUESTION, turn], **finished)
            shared = os.path.commonprefix([prompt, conversation])  # noqa: RUF071 (not paths)
            shared = _UNFINISHED_TAG.sub("", shared)
            written = conversation.removeprefix(shared).removesuffix(end_of_turn)
            if _PLACE in written:
                calls[written] = conversation
    return calls


def _reads(make_parser: MakeParser, name: str, written: str) -> bool:
    """A parser can raise anything, on another family's tokenizer or text."""
    with contextlib.suppress(Exception):
        _, calls = make_parser(name).parse_non_stream(written)
        return [(call.name, json.loads(call.parameters)) for call in calls] == [(_NAME, _ARGUMENTS)]
    return False


def _best_reader(
    make_parser: MakeParser, names: Iterable[str], guess: str | None, calls: Iterable[str]
) -> str | None:
    """SGLang's rules tell apart the families that share a format, so their guess comes first."""
    first = [guess] if guess and guess not in _ORIGINALS else []
    lenient = None
    for name, written in itertools.product(dict.fromkeys([*first, *_ORIGINALS, *names]), calls):
        if _reads(make_parser, name, written):
            # A forced call starts with the parser's own tag, so that must be the model's too.
            if name in (guess, *_ORIGINALS) or make_parser(name).detector.bot_token in written:
                return name
            lenient = lenient or name
    return lenient


def choose_tool_call_parser(
    render: Render, guess: str | None, names: Iterable[str], make_parser: MakeParser
) -> ParserChoice:
    """`guess` is SGLang's choice, and `names` are all of its parsers."""
    calls = _written_calls(render)
    if reader := _best_reader(make_parser, names, guess, calls):
        return ParserChoice(reader, "it reads back the tool call that the chat template writes")
    if not calls and guess is None:
        return ParserChoice(None, "the chat template writes no tool calls")
    if guess and (
        not calls
        or guess == HARMONY_PARSER  # Its template orders a call's header unlike its model.
        or any(map(make_parser(guess).has_tool_call, calls.values()))
    ):
        return ParserChoice(guess, "SGLang's rules match the chat template")
    return ParserChoice(
        None,
        "no parser reads the tool call that the chat template writes, so calls that are not "
        "forced will be left in `content`",
    )
