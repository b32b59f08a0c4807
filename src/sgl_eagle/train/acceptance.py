"""Acceptance rates and accept length, as a server would report them for a stored text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

_FIRST_BUCKET_SIZE = 128


def rounds(matches: Sequence[int], depth: int) -> Iterator[tuple[int, int, int]]:
    """Each round's offset in the response, its drafts within the text, and those accepted.

    `matches[i]` is how many drafts in a row match the text after token i of the response. The
    prefill gives token 0, and a round its accepted drafts and a bonus token. So rounds begin more
    often after a rejection, where drafting is harder, and a mean over all tokens would be too high.
    """
    offset, last = 0, len(matches) - 1
    while offset < last:
        drafted = min(depth, last - offset)
        accepted = min(matches[offset], drafted)
        yield offset, drafted, accepted
        offset += accepted + 1


def _context_bucket(context: int) -> tuple[int, int]:
    """The power-of-two bucket of a context length, as its first and last length."""
    if context < _FIRST_BUCKET_SIZE:
        return 0, _FIRST_BUCKET_SIZE - 1
    low = 1 << context.bit_length() - 1
    return low, 2 * low - 1


@dataclass
class AcceptanceCounts:
    """`counts` is keyed by a quantity and by its draft position, depth or context bucket."""

    depth: int
    counts: Counter[tuple[str, Any]] = field(default_factory=Counter)

    def add(self, prompt_length: int, matches: Sequence[int], draftable: int) -> None:
        """Count one sample. `draftable` of its response's tokens are in the draft vocabulary."""
        counts = self.counts
        counts.update({("samples", 0): 1, ("tokens", 0): len(matches), ("draftable", 0): draftable})
        for depth in range(1, self.depth + 1):
            for offset, drafted, accepted in rounds(matches, depth):
                keys: list[Any] = [depth]
                if depth == self.depth:
                    keys.append(_context_bucket(prompt_length + offset + 1))
                    counts.update(("drafted", position) for position in range(drafted))
                    counts.update(("accepted", position) for position in range(accepted))
                for key in keys:
                    counts["rounds", key] += 1
                    counts["emitted", key] += min(accepted + 1, len(matches) - 1 - offset)

    def __add__(self, other: "AcceptanceCounts") -> "AcceptanceCounts":
        return AcceptanceCounts(self.depth, self.counts + other.counts)

    def _ratio(self, part: str, whole: str, key: Any) -> float:
        return self.counts[part, key] / max(1, self.counts[whole, key])

    @property
    def accept_length(self) -> float:
        return self._ratio("emitted", "rounds", self.depth)

    @property
    def by_position(self) -> list[float]:
        return [self._ratio("accepted", "drafted", position) for position in range(self.depth)]

    def __str__(self) -> str:
        rates = ", ".join(f"{rate:.1%}" for rate in self.by_position)
        return f"acceptance by position {rates}; accept length {self.accept_length:.3f}"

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
                self._ratio("emitted", "rounds", depth + 1) for depth in range(self.depth)
            ],
            "by_context": [
                {
                    "from": key[0],
                    "to": key[1],
                    "rounds": self.counts["rounds", key],
                    "accept_length": self._ratio("emitted", "rounds", key),
                }
                for key in contexts
            ],
        }
