"""From which drafts match a text to the figures that a server would report for it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

_SHORTEST_CONTEXTS = 128


def rounds(runs: Sequence[int], depth: int) -> Iterator[tuple[int, int, int]]:
    """Each round's place in the response, its drafts that the text can judge, and those accepted.

    `runs[i]` is how many drafts in a row match the text after token i of the response. The prefill
    gives token 0, and a round its accepted drafts and one token more. So rounds begin more often
    after a miss, where drafting is harder, and a mean over all tokens would be too high.
    """
    place, last = 0, len(runs) - 1
    while place < last:
        judged = min(depth, last - place)
        accepted = min(runs[place], judged)
        yield place, judged, accepted
        place += accepted + 1


def _context_range(context: int) -> tuple[int, int]:
    if context < _SHORTEST_CONTEXTS:
        return 0, _SHORTEST_CONTEXTS - 1
    low = 1 << context.bit_length() - 1
    return low, 2 * low - 1


@dataclass
class AcceptanceCounts:
    """Counts, each keyed by what is counted and where."""

    depth: int
    counts: Counter[tuple[str, Any]] = field(default_factory=Counter)

    def add(self, prompt_length: int, runs: Sequence[int], draftable: int) -> None:
        """One sample, `draftable` of whose response's tokens the drafter is able to propose."""
        counts = self.counts
        counts.update({("samples", 0): 1, ("tokens", 0): len(runs), ("draftable", 0): draftable})
        for depth in range(1, self.depth + 1):
            for place, judged, accepted in rounds(runs, depth):
                keys: list[Any] = [depth]
                if depth == self.depth:
                    keys.append(_context_range(prompt_length + place + 1))
                    counts.update(("judged", position) for position in range(judged))
                    counts.update(("accepted", position) for position in range(accepted))
                for key in keys:
                    counts["rounds", key] += 1
                    counts["gained", key] += min(accepted + 1, len(runs) - 1 - place)

    def __add__(self, other: "AcceptanceCounts") -> "AcceptanceCounts":
        return AcceptanceCounts(self.depth, self.counts + other.counts)

    def _ratio(self, part: str, whole: str, key: Any) -> float:
        return self.counts[part, key] / max(1, self.counts[whole, key])

    @property
    def accept_length(self) -> float:
        return self._ratio("gained", "rounds", self.depth)

    @property
    def by_position(self) -> list[float]:
        return [self._ratio("accepted", "judged", position) for position in range(self.depth)]

    def __str__(self) -> str:
        shares = ", ".join(f"{share:.1%}" for share in self.by_position)
        return f"acceptance by position {shares}; accept length {self.accept_length:.3f}"

    def as_json(self) -> dict[str, Any]:
        contexts = sorted({key for _, key in self.counts if isinstance(key, tuple)})
        return {
            "samples": self.counts["samples", 0],
            "response_tokens": self.counts["tokens", 0],
            "vocabulary_coverage": self._ratio("draftable", "tokens", 0),
            "depth": self.depth,
            "rounds": self.counts["rounds", self.depth],
            "accept_length": self.accept_length,
            "acceptance_by_position": self.by_position,
            "accept_length_by_depth": [
                self._ratio("gained", "rounds", depth + 1) for depth in range(self.depth)
            ],
            "by_context": [
                {
                    "from": key[0],
                    "to": key[1],
                    "rounds": self.counts["rounds", key],
                    "accept_length": self._ratio("gained", "rounds", key),
                }
                for key in contexts
            ],
        }
