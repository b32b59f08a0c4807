"""Counts of decode rounds since the server started. A round counts once per request."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

# A fitting drafter gets over 40% of its first drafts right, and a wrong one next to none.
_NEAR_ZERO = 0.05
# `auto` soon stops drafting from a wrong one, so there is little more evidence to wait for.
_EVIDENCE = 32


class Tally:
    def __init__(self) -> None:
        self.depth: int | None = None
        self.switches = 0
        self.rounds: Counter[int] = Counter()  # by depth
        self.runs: Counter[int] = Counter()  # by the number of drafts accepted

    def record(self, depth: int, accepted: Sequence[int]) -> None:
        self.switches += self.depth not in (None, depth)
        self.depth = depth
        self.rounds[depth] += len(accepted)
        self.runs.update(accepted)

    def _by_position(self, counts: Counter[int]) -> list[int]:
        positions = range(1, max(self.rounds, default=0) + 1)
        return [sum(n for length, n in counts.items() if length >= at) for at in positions]

    @property
    def drafter_looks_wrong(self) -> bool:
        drafted = self.rounds.total() - self.rounds[0]
        return drafted >= _EVIDENCE and self.runs.total() - self.runs[0] < _NEAR_ZERO * drafted

    def summary(self) -> dict[str, Any]:
        return {
            "depth": self.depth,
            "switches": self.switches,
            "rounds_by_depth": {str(depth): n for depth, n in sorted(self.rounds.items())},
            "proposed_by_position": self._by_position(self.rounds),
            "accepted_by_position": self._by_position(self.runs),
        }
