"""The target's tokenizer and chat template, and how they lay out a turn."""

import contextlib
import copy
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from sgl_eagle.client.prompts import Conversation
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.models import Model
from sgl_eagle.common.think_tags import FORMATS, HARMONY_PARSER

_QUESTION, _THOUGHT, _ANSWER = "QuestionGoesHere", "ThoughtGoesHere", "AnswerGoesHere"


class UnusablePromptError(SglEagleError):
    """One prompt gives no sample. Others still may."""


class ThinkDelimiters(NamedTuple):
    """What a model writes before its reasoning, and between that and its answer."""

    before: str
    between: str


def from_user(message: str) -> Conversation:
    return Conversation([{"role": "user", "content": message}])


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """A message as SGLang and vLLM hand it to a template: no null content, and parsed arguments."""
    message = copy.deepcopy(message) | {"content": message["content"] or ""}
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


class Template:
    """The tokenizer loads on first use, as a run that gets ids from its server may need none."""

    def __init__(
        self, model: Model | Path, trust_remote_code: bool, variables: dict[str, Any] | None = None
    ) -> None:
        self._model = model
        self._trust_remote_code = trust_remote_code
        self.variables = variables or {}

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        model = self._model
        try:
            folder = model if isinstance(model, Path) else model.fetch(weights=False)
            tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=self._trust_remote_code
            )
            tokenizer.get_chat_template()
        except (SglEagleError, OSError, ValueError, ImportError) as error:
            raise SglEagleError(
                f"this run needs the tokenizer and chat template of --target: {error}"
            ) from None
        return tokenizer

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def request(self, chat: Conversation) -> dict[str, Any]:
        """The prompt's fields of a chat request. The run's variables win over the prompt's own."""
        variables = chat.options.get("chat_template_kwargs", {}) | self.variables
        return chat.body() | ({"chat_template_kwargs": variables} if variables else {})

    def render(self, chat: Conversation, add_generation_prompt: bool = True) -> str:
        render = self.tokenizer.apply_chat_template
        request = self.request(chat)
        variables: dict[str, Any] = {
            name: request[name] for name in ("tools", "reasoning_effort") if name in request
        }
        variables |= request.get("chat_template_kwargs", {})
        variables |= {"add_generation_prompt": add_generation_prompt, "tokenize": False}
        try:
            return render(list(map(_for_template, chat.messages)), **variables)
        except Exception as error:  # A template is a program, so it can raise anything.
            raise UnusablePromptError(f"the chat template refused it: {error}") from None

    def prompt(self, chat: Conversation) -> list[int]:
        return self.encode(self.render(chat))

    @functools.cached_property
    def user_turn(self) -> list[int]:
        """A prompt that is cut off just where the user's words would begin."""
        return self.encode(self.render(from_user(_QUESTION)).partition(_QUESTION)[0])

    @functools.cached_property
    def end_of_user_turn(self) -> int | None:
        return self._leading_special_token(
            self.render(from_user(_QUESTION)).partition(_QUESTION)[2]
        )

    def _leading_special_token(self, text: str) -> int | None:
        """The token that `text` starts with, if it is a special or added token."""
        first = self.encode(text.strip())[:1]
        return first[0] if first and first[0] in self.tokenizer.get_added_vocab().values() else None

    def _render_answered(self, *later: dict[str, str], **fields: str) -> str:
        """A placeholder conversation with its answer, rendered. Empty if the template refuses."""
        turn = {"role": "assistant", "content": _ANSWER, **fields}
        chat = Conversation([*from_user(_QUESTION).messages, turn, *later])
        with contextlib.suppress(UnusablePromptError):
            return self.render(chat, add_generation_prompt=False)
        return ""

    @functools.cached_property
    def end_of_reply(self) -> int | None:
        """The end-of-turn token. GLM has none, and ends a reply by opening the user's next turn."""
        asked_again = from_user(_QUESTION).messages
        for rendered in (self._render_answered(), self._render_answered(*asked_again)):
            if (token := self._leading_special_token(rendered.partition(_ANSWER)[2])) is not None:
                return token
        return self.tokenizer.eos_token_id

    def _before_answer(self, **fields: str) -> str | None:
        """What the template puts between the prompt and the answer of a finished turn."""
        prompt, rendered = self.render(from_user(_QUESTION)), self._render_answered(**fields)
        if not rendered.startswith(prompt) or _ANSWER not in rendered:
            return None
        return rendered[len(prompt) :].partition(_ANSWER)[0]

    @functools.cached_property
    def _think_tags(self) -> tuple[str, str] | None:
        source, vocabulary = self.tokenizer.get_chat_template(), self.tokenizer.get_added_vocab()
        for known in (source, vocabulary):
            for opening, closing, parser in FORMATS:
                if parser == HARMONY_PARSER and closing in known:
                    return f"{opening}<|message|>", f"<|end|><|start|>assistant{closing}<|message|>"
                if closing in known:
                    return opening, closing
        return None

    @functools.cached_property
    def opens_thinking(self) -> bool:
        prompt = self.render(from_user(_QUESTION)).rstrip()
        return self._think_tags is not None and prompt.endswith(self._think_tags[0])

    @functools.cached_property
    def reasoning_delimiters(self) -> list[ThinkDelimiters]:
        """The delimiters that this model may put around its reasoning, the likeliest first.

        Many templates drop the reasoning of a finished turn, and so show only the tags.
        """
        found = []
        fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        before, shown, between = (self._before_answer(**fields) or "").partition(_THOUGHT)
        if shown:
            found.append(ThinkDelimiters(before, between))
        if self._think_tags:
            opening, closing = self._think_tags
            for gap in ("", "\n"):
                before = "" if self.opens_thinking else opening + gap
                found.append(ThinkDelimiters(before, gap + closing + 2 * gap))
        return list(dict.fromkeys(found))

    @functools.cached_property
    def answer_starts(self) -> list[str]:
        """What may come before an answer that has no reasoning, the likeliest first."""
        empty_blocks = (each.before + each.between for each in self.reasoning_delimiters)
        starts = ["", self._before_answer(), *empty_blocks]
        return [start for start in dict.fromkeys(starts) if start is not None]
