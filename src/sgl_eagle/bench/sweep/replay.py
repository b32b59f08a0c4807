"""The sessions of a replay. They depend on the settings, the point and the repeat, never the arm.

A request holds the logged history, not the model's own replies, so arms cannot drift apart.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from sgl_eagle.bench.sweep.results import Point, PromptSet, SweepSettings
from sgl_eagle.bench.sweep.sessions import Session
from sgl_eagle.bench.sweep.workload import WARMUP, digest
from sgl_eagle.client.prompts import Conversation, read_conversations
from sgl_eagle.common.errors import SglEagleError

# These sessions are model-written, and were never used to train a drafter.
BUILTIN_SESSIONS = Path(__file__).with_name("sessions.jsonl")
# The second turn is the first to extend a cached prefix, which takes other kernels.
_WARMUP_TURNS = 2


def turn_lengths(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """For each turn, the number of messages in its request.

    Assistant messages in a row are one turn, and a greeting before the user's first is none. A log
    of requests lacks the last reply, so a conversation that waits for one has one more turn.
    """
    roles = [message["role"] for message in messages]
    lengths, waiting = [], False
    for length, role in enumerate([*roles, "assistant"]):
        if role == "assistant" and waiting:
            lengths.append(length)
        waiting = role in ("user", "tool") or (waiting and role != "assistant")
    return lengths


@dataclass(frozen=True)
class LoggedTurns:
    """A conversation, and the turns of it that are replayed."""

    number: int  # its place among the file's conversations, from 1
    conversation: Conversation
    lengths: list[int]

    def prompt(self, turn: int) -> dict[str, Any]:
        messages = self.conversation.messages[: self.lengths[turn]]
        return replace(self.conversation, messages=messages).body()

    def marked(self, mark: str) -> Self:
        """With a line before the first turn, after which it shares no prefix with the original."""
        messages = list(self.conversation.messages)
        at = next(n for n, message in enumerate(messages) if message["role"] in ("user", "tool"))
        messages[at] = {**messages[at], "content": f"{mark}\n{messages[at]['content']}"}
        return replace(self, conversation=replace(self.conversation, messages=messages))


def choose_conversations(
    path: Path | None, seed: int, count: int, max_turns: int | None, column: str | None = None
) -> tuple[list[LoggedTurns], PromptSet]:
    """A seeded sample of up to `count`, in a seeded order. Only the sample is held in memory."""
    logged = (
        LoggedTurns(number, conversation, turn_lengths(conversation.messages)[:max_turns])
        for number, conversation in enumerate(
            read_conversations(path or BUILTIN_SESSIONS, column), 1
        )
    )
    playable = (each for each in logged if each.lengths)
    sample = heapq.nsmallest(count, playable, key=lambda each: digest([seed, each.number]))
    if not sample:
        raise SglEagleError(f"{path} has no turn to replay: expected messages from a user")
    whole = digest([digest(each.prompt(-1)) for each in sample])
    return sample, PromptSet(
        name=path.name if path else "built-in", count=len(sample), digest=whole
    )


@dataclass(frozen=True)
class Replay:
    settings: SweepSettings
    conversations: list[LoggedTurns]

    def cut_to(self, kept_turns: Mapping[int, int]) -> Self:
        """`kept_turns` is by a conversation's number. One that keeps no turn is left out."""
        cut = (
            replace(each, lengths=each.lengths[: kept_turns.get(each.number)])
            for each in self.conversations
        )
        return replace(self, conversations=[each for each in cut if each.lengths])

    def sessions(self, point: Point, repeat: int) -> list[Session]:
        """One for each user. Each repeat takes the next conversations in order."""
        sessions, openings = [], set()
        for user in range(point.concurrency):
            number = repeat * point.concurrency + user
            logged = self.conversations[number % len(self.conversations)]
            # Users can outnumber conversations, and a log can hold one at several lengths.
            opening = digest(logged.prompt(0)["messages"])
            if opening in openings:
                logged = logged.marked(f"#{user + 1}")
            openings.add(opening)
            turns = range(len(logged.lengths))[: _WARMUP_TURNS if repeat == WARMUP else None]
            bodies = [
                logged.prompt(turn) | self._sampling(point, repeat, [number, turn])
                for turn in turns
            ]
            sessions.append(Session(bodies, f"conversation {logged.number}"))
        return sessions

    def _sampling(self, point: Point, repeat: int, place: list[int]) -> dict[str, Any]:
        settings = self.settings
        limit = settings.warmup_tokens if repeat == WARMUP else settings.max_tokens
        fields = {"max_tokens": limit, "temperature": point.temperature}
        if point.temperature:
            fields |= {"top_p": settings.top_p, "seed": int(digest([settings.seed, *place], 7), 16)}
        return fields
