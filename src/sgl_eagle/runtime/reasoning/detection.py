"""Correct SGLang's choice of a reasoning parser by what the chat template really renders.

SGLang matches the template's source and the vocabulary, which a family's thinking and
non-thinking models share. Their prompts differ.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from sgl_eagle.common.think_tags import ANY_TAG, CLOSE, OPEN, THINK_PARSERS

# As a tokenizer's apply_chat_template: messages and the template's variables in, the prompt out.
Render = Callable[..., str]

_DEEPSEEK = "<｜Assistant｜>"
QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
_ON = {"thinking": True, "enable_thinking": True, "thinking_mode": "enabled"}
_OFF = {"thinking": False, "enable_thinking": False, "thinking_mode": "disabled"}


class ParserChoice(NamedTuple):
    parser: str | None
    reason: str


def trial_prompt(render: Render, messages: list[Any], **variables: Any) -> str:
    """The rendered prompt, or '' if the template fails. A Jinja template can raise anything."""
    with contextlib.suppress(Exception):
        return render(messages, **{"add_generation_prompt": True, **variables})
    return ""


def choose_reasoning_parser(
    render: Render, source: str, guess: str | None, has_switch: bool = False
) -> ParserChoice:
    """`guess` is SGLang's choice, and `has_switch` whether it knows the template's switch."""
    default, on, off = (trial_prompt(render, [QUESTION], **switch) for switch in ({}, _ON, _OFF))
    # The earlier turn has no reasoning. A template that gives it tags anyway expects them always.
    history = trial_prompt(render, [QUESTION, ANSWER, QUESTION])
    if not default:
        return ParserChoice(
            guess, "SGLang's rules decide, as the chat template refused a trial prompt"
        )

    tag = ANY_TAG.search(default + on + off + history)
    parser = guess
    # deepseek-r1 is also SGLang's name for any template with think tags that it cannot place.
    if guess in (None, "deepseek-r1") and tag and tag[0] in (OPEN, CLOSE):
        if _DEEPSEEK in default and trial_prompt(render, [QUESTION], thinking=True) != default:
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
