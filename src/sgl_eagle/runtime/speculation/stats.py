"""Counts of decode rounds since the server started. A round counts once per request."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

# A fitting drafter gets over 40% of its first drafts right, and a wrong one next to none.
_MIN_ACCEPT_RATE = 0.05
# `auto` soon stops drafting from a wrong drafter, so the verdict cannot wait for many rounds.
_MIN_ROUNDS = 32


class RoundStats:
    def __init__(self) -> None:
        self.depth: int | None = None
        self.switches = 0
        self.rounds: Counter[int] = Counter()  # by depth
        self.accepted: Counter[int] = Counter()  # rounds, by the number of drafts accepted

    def record(self, depth: int, accepted: Sequence[int]) -> None:
        self.switches += self.depth not in (None, depth)
        self.depth = depth
        self.rounds[depth] += len(accepted)
        self.accepted.update(accepted)

    def _by_position(self, counts: Counter[int]) -> list[int]:
        positions = range(1, max(self.rounds, default=0) + 1)
        return [sum(n for length, n in counts.items() if length >= at) for at in positions]

    @property
    def drafter_looks_wrong(self) -> bool:
        drafted = self.rounds.total() - self.rounds[0]
        return (
            drafted >= _MIN_ROUNDS
            and self.accepted.total() - self.accepted[0] < _MIN_ACCEPT_RATE * drafted
        )

    def summary(self) -> dict[str, Any]:
        return {
            "depth": self.depth,
            "switches": self.switches,
            "rounds_by_depth": {str(depth): n for depth, n in sorted(self.rounds.items())},
            "proposed_by_position": self._by_position(self.rounds),
            "accepted_by_position": self._by_position(self.accepted),
        }
