"""Counts of decode rounds since the server started. A round counts once per request."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sgl_eagle.runtime.speculation.policy.copies import Lookup

SOURCES = ("drafter", "copy")

# A fitting drafter gets over 40% of its first drafts right, and a wrong one next to none.
_MIN_ACCEPT_RATE = 0.05
# `auto` soon stops drafting from a wrong drafter, so the verdict cannot wait for many rounds.
_MIN_ROUNDS = 32


class Proposal(NamedTuple):
    """A request's drafts in one round. Filler, which pads them to its depth, is not counted."""

    source: str
    drafts: int


def proposal(lookup: Lookup, depth: int, steps: int) -> Proposal | None:
    """A copy that only repeats the drafter's chain counts as the drafter's."""
    if lookup.copied and lookup.fork < depth:
        return Proposal("copy", depth)
    return Proposal("drafter", steps) if steps else None


class RoundStats:
    def __init__(self) -> None:
        self.depth: int | None = None
        self.switches = 0
        self.rounds: Counter[int] = Counter()  # by depth
        self.accepted: Counter[int] = Counter()  # rounds, by the number of drafts accepted
        self.by_source: dict[str, Counter[str]] = {source: Counter() for source in SOURCES}
        self._first_drafts: Counter[bool] = Counter()  # the drafter's, by whether they were right

    def record(self, depth: int, accepted: Sequence[int]) -> None:
        self.switches += self.depth not in (None, depth)
        self.depth = depth
        self.rounds[depth] += len(accepted)
        self.accepted.update(accepted)

    def record_sources(
        self, proposals: Sequence[Proposal | None], accepted: Sequence[int]
    ) -> dict[str, Counter[str]]:
        """Returns what the round added."""
        added: dict[str, Counter[str]] = {source: Counter() for source in SOURCES}
        for each, count in zip(proposals, accepted, strict=True):
            if each is not None:
                counts = added[each.source]
                counts["rounds"] += 1
                counts["proposed"] += each.drafts
                counts["accepted"] += min(count, each.drafts)
        for source, counts in added.items():
            self.by_source[source].update(counts)
        return added

    def record_first_drafts(self, are_right: Iterable[bool]) -> None:
        self._first_drafts.update(are_right)

    def _by_position(self, counts: Counter[int]) -> list[int]:
        positions = range(1, max(self.rounds, default=0) + 1)
        return [sum(n for length, n in counts.items() if length >= at) for at in positions]

    @property
    def drafter_looks_wrong(self) -> bool:
        drafted = self._first_drafts.total()
        return drafted >= _MIN_ROUNDS and self._first_drafts[True] < _MIN_ACCEPT_RATE * drafted

    def summary(self) -> dict[str, Any]:
        return {
            "depth": self.depth,
            "switches": self.switches,
            "rounds_by_depth": {str(depth): n for depth, n in sorted(self.rounds.items())},
            "proposed_by_position": self._by_position(self.rounds),
            "accepted_by_position": self._by_position(self.accepted),
            "drafter_looks_wrong": self.drafter_looks_wrong,
            "first_drafts": {
                "proposed": self._first_drafts.total(),
                "accepted": self._first_drafts[True],
            },
            "by_source": {
                source: {name: counts[name] for name in ("rounds", "proposed", "accepted")}
                for source, counts in self.by_source.items()
            },
        }
