"""What a server makes of a replay's conversations: the turns that fit, and what it renders."""

import asyncio
import bisect
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sgl_eagle.bench.sweep.endpoint import Endpoint
from sgl_eagle.bench.sweep.replay import LoggedTurns, Replay
from sgl_eagle.bench.sweep.results import ReplayFit
from sgl_eagle.common.errors import SglEagleError

# Room for the tokens that a speculating server reserves for drafts, and for a session's mark.
SPARE_TOKENS = 80
_MOST_NAMED = 10
_FILLER = " lorem ipsum" * 8

Body = dict[str, Any]
TokenCounter = Callable[[Body], int | None]


def _lengthened(body: Body) -> Iterator[tuple[str, Body]]:
    """For each part of tool use that the request has, a copy in which that part is longer."""
    if body.get("tools"):
        longer = copy.deepcopy(body)
        function = longer["tools"][0].setdefault("function", {})
        function["description"] = (function.get("description") or "") + _FILLER
        yield "tools", longer
    if any(message.get("tool_calls") for message in body["messages"]):
        longer = copy.deepcopy(body)
        calls = next(each["tool_calls"] for each in longer["messages"] if each.get("tool_calls"))
        calls[0]["function"]["name"] += _FILLER.replace(" ", "_")
        yield "tool calls", longer
    if any(message["role"] == "tool" for message in body["messages"]):
        longer = copy.deepcopy(body)
        next(each for each in longer["messages"] if each["role"] == "tool")["content"] += _FILLER
        yield "tool results", longer


def _not_rendered(conversations: Sequence[LoggedTurns], count: TokenCounter) -> list[str]:
    """A template ignores a part if the prompt does not grow with it."""
    ignored: dict[str, bool] = {}
    for logged in conversations:
        body = logged.prompt(-1)
        for part, longer in _lengthened(body):
            if part not in ignored and (tokens := count(body)):
                ignored[part] = count(longer) == tokens
    return [part for part in ignored if ignored[part]]


def _turns_that_fit(logged: LoggedTurns, room: int, count: TokenCounter) -> int:
    """A turn that cannot be counted is kept. If the server refuses it, the error names it."""

    def tokens(turn: int) -> int:
        return count(logged.prompt(turn)) or 0

    turns = len(logged.lengths)
    return turns if tokens(-1) <= room else bisect.bisect(range(turns - 1), room, key=tokens)


def fit_replay(replay: Replay, endpoints: Sequence[Endpoint]) -> ReplayFit:
    """The first server counts the tokens, and the shortest context is the limit."""

    def count(body: Body) -> int | None:
        return asyncio.run(endpoints[0].prompt_length(body))

    limit = min(filter(None, (each.context_length for each in endpoints)), default=None)
    fit = ReplayFit(context_length=limit, not_rendered=_not_rendered(replay.conversations, count))
    if limit is None:
        return fit
    reply = replay.settings.max_tokens
    for logged in replay.conversations:
        turns = _turns_that_fit(logged, limit - reply - SPARE_TOKENS, count)
        if turns < len(logged.lengths):
            fit.kept_turns[logged.number] = turns
    if not replay.cut_to(fit.kept_turns).conversations:
        raise SglEagleError(
            f"no conversation's first turn fits the server's context of {limit:,} tokens, beside "
            f"a reply of {reply:,} and {SPARE_TOKENS} to spare. Lower --max-tokens, or serve a "
            "longer context."
        )
    return fit


def describe_fit(fit: ReplayFit) -> list[str]:
    notes = []
    if fit.kept_turns:
        cuts = [
            f"{number} ends after turn {turns}" if turns else f"{number} is left out"
            for number, turns in sorted(fit.kept_turns.items())
        ]
        more = f", and {len(cuts) - _MOST_NAMED} more in results.json" * (len(cuts) > _MOST_NAMED)
        notes.append(
            f"Conversations outgrow the context of {fit.context_length} tokens: number "
            f"{', '.join(cuts[:_MOST_NAMED])}{more}."
        )
    if fit.not_rendered:
        notes.append(
            f"The chat template ignores {' and '.join(fit.not_rendered)}: they are sent, but the "
            "model does not see them."
        )
    return notes
