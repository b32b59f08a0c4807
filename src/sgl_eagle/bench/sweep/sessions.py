"""Sessions, whose requests one user sends in order, and their arrivals in an open loop. Pure."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Session:
    """A replayed conversation, or a single prompt."""

    bodies: list[dict[str, Any]]
    # What an error calls a replayed conversation.
    name: str | None = None
    # When each request is due, in seconds from the cell's start. Empty in a closed loop.
    arrivals: tuple[float, ...] = ()


def with_arrivals(sessions: Sequence[Session], rate: float, seed: str) -> list[Session]:
    """One Poisson process of `rate` requests a second, which starts with an arrival.

    Arrivals go to the sessions in rotation. That leaves a turn the most time to end before the
    next turn of its conversation is due.
    """
    rng, clock = random.Random(seed), 0.0
    arrivals: list[list[float]] = [[] for _ in sessions]
    for turn in range(max(len(session.bodies) for session in sessions)):
        for session, times in zip(sessions, arrivals, strict=True):
            if turn < len(session.bodies):
                times.append(clock)
                clock += rng.expovariate(rate)
    return [replace(s, arrivals=tuple(times)) for s, times in zip(sessions, arrivals, strict=True)]
