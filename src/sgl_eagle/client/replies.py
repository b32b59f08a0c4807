"""Chat completions of SGLang, vLLM and llama.cpp, streamed or not, read into plain records."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sgl_eagle.client.http import RequestError

CHAT = "/v1/chat/completions"
REASONING_FIELDS = ("reasoning", "reasoning_content")  # vLLM's name and SGLang's
OUT_OF_TIME = "time"  # The finish reason of a stream that we stopped reading.
# What the readers in this package raise on JSON of an unexpected shape.
SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class DraftCounts:
    """Verify rounds, the tokens that they gave, and the draft tokens proposed and accepted.

    `tokens` leaves out each reply's first, which comes from the prefill.
    """

    rounds: int = 0
    tokens: int = 0
    proposed: int = 0
    accepted: int = 0

    def plus(self, other: "DraftCounts", sign: int = 1) -> "DraftCounts":
        return DraftCounts(
            **{name: n + sign * getattr(other, name) for name, n in vars(self).items()}
        )


@dataclass(frozen=True)
class Reply:
    content: str = ""
    thoughts: dict[str, str] = field(default_factory=dict)  # reasoning by field name, if not blank
    finish: str = "stop"
    token_ids: tuple[int, ...] = ()  # empty unless the server returns them
    drafts: DraftCounts = DraftCounts()

    @property
    def reasoning(self) -> str:
        return next(iter(self.thoughts.values()), "")

    @property
    def finished(self) -> bool:
        return self.finish == "stop"

    @property
    def blank(self) -> bool:
        return not (self.content.strip() or self.thoughts)


@contextlib.contextmanager
def expecting_openai_format(url: str, body: Any) -> Iterator[None]:
    """Turns a failure to read `body` into a RequestError that quotes it."""
    try:
        yield
    except SHAPE_ERRORS as error:
        message = f"{url} did not answer as the OpenAI API does ({error}): {body!r:.200}"
        raise RequestError(message, 200) from None


def read_whole(body: Any) -> Reply:
    return _read([body], [body["choices"][0]], "message", "stop")


def read_stream(events: list[Any], complete: bool = True) -> Reply:
    choices = [choice for event in events for choice in event.get("choices") or []]
    return _read(events, choices, "delta", "stop" if complete else OUT_OF_TIME)


def text_field(value: Any) -> str:
    """A JSON field that must be a string or null, where null reads as empty."""
    if not isinstance(value, str | None):
        raise TypeError(f"{value!r:.60} is not text")
    return value or ""


def _read(bodies: list[Any], choices: list[Any], key: str, finish: str) -> Reply:
    """`key` names each choice's message, and `finish` stands unless a choice gives a reason."""

    def joined(name: str) -> str:
        return "".join(text_field(choice[key].get(name)) for choice in choices)

    # vLLM puts token ids in the choices, and SGLang in its `sglext` extension.
    ids = [token for choice in choices for token in choice.get("token_ids") or []]
    drafts = DraftCounts()
    for body in bodies:
        extension = body.get("sglext") or {}
        ids += (extension.get("output_ids") or [[]])[0]
        if (spec := extension.get("spec_tokens_details")) and body.get("usage"):
            drafts = DraftCounts(
                rounds=int(spec["spec_verify_ct"]),
                tokens=int(body["usage"]["completion_tokens"]) - 1,
                proposed=int(spec["spec_num_proposed_drafts"]),
                accepted=int(spec["spec_num_correct_drafts"]),
            )
    for choice in choices:
        finish = text_field(choice.get("finish_reason")) or finish
    thoughts = {name: text for name in REASONING_FIELDS if (text := joined(name)).strip()}
    return Reply(joined("content"), thoughts, finish, tuple(ids), drafts)


def read_tool_calls(pieces: list[Any]) -> list[tuple[str, Any]]:
    """Each call's name and arguments, from the items of a stream's `delta.tool_calls`.

    Ids are random, and a parser's spacing can depend on the chunks, so neither is kept.
    """
    calls: dict[int, tuple[str, Any]] = {}
    for piece in pieces:
        index, function = piece.get("index") or 0, piece.get("function") or {}
        name, arguments = calls.get(index, ("", ""))
        name += text_field(function.get("name"))
        calls[index] = name, arguments + text_field(function.get("arguments"))
    for index, (name, arguments) in calls.items():
        with contextlib.suppress(ValueError):  # The token limit can cut the arguments short.
            calls[index] = name, json.loads(arguments)
    return list(calls.values())


def read_calls(bodies: list[Any], is_streamed: bool) -> list[tuple[str, Any]]:
    """The tool calls in a stream's events, or in the one body of a whole reply."""
    choices = [choice for body in bodies for choice in body.get("choices") or []]
    key = "delta" if is_streamed else "message"
    pieces = [piece for choice in choices for piece in choice[key].get("tool_calls") or []]
    if not is_streamed:  # Each is a call of its own, and need have no index.
        pieces = [{**piece, "index": index} for index, piece in enumerate(pieces)]
    return read_tool_calls(pieces)


def read_cached_tokens(body: Any) -> int | None:
    """The prompt tokens that came from the prefix cache, if this reply or event tells."""
    details = (body.get("usage") or {}).get("prompt_tokens_details") or {}
    if details.get("cached_tokens") is not None:
        return int(details["cached_tokens"])
    if tiers := (body.get("sglext") or {}).get("cached_tokens_details"):
        return sum(int(tiers.get(tier) or 0) for tier in ("device", "host", "storage"))
    return None


def read_meta_info(body: Any) -> DraftCounts:
    """The rounds and tokens of an SGLang chat completion that set `return_meta_info`."""
    meta = body["choices"][0]["meta_info"]
    return DraftCounts(rounds=meta.get("spec_verify_ct", 0), tokens=meta["completion_tokens"] - 1)
