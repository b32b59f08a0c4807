"""Token ids for a reply that came as text alone.

Rendering the finished turn would not do: many templates drop its reasoning. So the reply is put
back between the model's think tokens, and kept only if it decodes to the same text and has as many
tokens as the server counted.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from sgl_eagle.check.tags import tags_in
from sgl_eagle.client.prompts import Conversation
from sgl_eagle.client.replies import Reply
from sgl_eagle.datagen.chat_template import Template, ThinkDelimiters, UnusablePromptError

# A model sometimes spells a word in other tokens than its tokenizer would.
TOLERANCE = 0.02


class Usage(NamedTuple):
    prompt: int
    response: int


class _ReplyLayout(NamedTuple):
    """One guess at what the server's reasoning parser took out of the generated text."""

    delimiters: ThinkDelimiters
    trimmed: bool  # whether the server stripped the white space beside the think tags
    counts_end: bool  # whether the server's usage counts the end-of-turn token


class Retokenizer:
    def __init__(self, template: Template) -> None:
        self._template = template
        # A server treats all replies alike, so the layout that most often matched its usage wins.
        self._exact: Counter[_ReplyLayout] = Counter()

    def _layouts(self, reply: Reply) -> Iterator[_ReplyLayout]:
        template = self._template
        if not reply.reasoning:
            # A think block that the prompt opened must have been closed somewhere.
            unclosed = template.opens_thinking and reply.finished and not tags_in(reply.content)
            candidates = [
                ThinkDelimiters("", start)
                for start in template.answer_starts
                if start or not unclosed
            ]
        elif not (candidates := template.reasoning_delimiters):
            raise UnusablePromptError(
                "it has reasoning, but the tokenizer of --target has no think tokens"
            )
        for counts_end in (True, False):
            for delimiters in candidates:
                spaced = delimiters != (delimiters.before.strip(), delimiters.between.strip())
                yield _ReplyLayout(delimiters, spaced, counts_end)

    @staticmethod
    def _text(reply: Reply, layout: _ReplyLayout) -> str:
        reasoning, content = reply.reasoning, reply.content
        if layout.trimmed:
            reasoning, content = reasoning.strip(), content.lstrip()
        if not reply.finished and not content:  # The reply was cut off while thinking.
            return layout.delimiters.before + reasoning
        return layout.delimiters.before + reasoning + layout.delimiters.between + content

    def _continuation(self, prompt: str, prompt_ids: list[int], text: str) -> list[int]:
        """The ids of `text` after the prompt. Some tokenizers put a space before lone text."""
        ids = self._template.encode(prompt + text)
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids[len(prompt_ids) :]
        return self._template.encode(text)

    def retokenize(
        self, chat: Conversation, reply: Reply, usage: Usage | None
    ) -> tuple[list[int], ...]:
        """The ids of the prompt and of the response."""
        template = self._template
        prompt = template.render(chat)
        prompt_ids = template.encode(prompt)
        if usage and usage.prompt != len(prompt_ids):
            raise UnusablePromptError(
                f"the server read {usage.prompt} prompt tokens, and the chat template of --target "
                f"gives {len(prompt_ids)}. Is it the server's model, with the same template?"
            )
        end = (
            [template.end_of_reply] if reply.finished and template.end_of_reply is not None else []
        )
        texts = {layout: self._text(reply, layout) for layout in self._layouts(reply)}
        encoded = {t: self._continuation(prompt, prompt_ids, t) for t in set(texts.values())}
        layout = next(iter(texts))
        if usage:
            counts = {k: len(encoded[t]) + k.counts_end * len(end) for k, t in texts.items()}
            layout = self._choose(counts, usage.response)
        ids = encoded[texts[layout]]
        if template.decode(prompt_ids + ids) != template.decode(prompt_ids) + texts[layout]:
            raise UnusablePromptError("its text does not come back the same through the tokenizer")
        return prompt_ids, ids + end

    def _choose(self, counts: dict[_ReplyLayout, int], written: int) -> _ReplyLayout:
        self._exact.update(layout for layout, count in counts.items() if count == written)
        ranked = sorted(counts, key=lambda layout: -self._exact[layout])
        for layout in ranked:
            if abs(counts[layout] - written) <= TOLERANCE * written:
                return layout
        found = counts[ranked[0]]
        hint = " Is reasoning being dropped on the way?" if found < 0.8 * written else ""
        raise UnusablePromptError(
            f"the server wrote {written} tokens, and its text has {found}.{hint}"
        )
