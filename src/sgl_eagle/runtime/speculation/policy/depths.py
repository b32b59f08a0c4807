"""The depths that a server may draft at, and which one each round gets.

Nothing here reads a clock or a device, so tensor-parallel ranks take the same steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


def candidate_depths(deepest: int, auto: bool) -> list[int]:
    return list(range(deepest + 1)) if auto else [0, deepest]


def batch_bucket(size: int) -> int:
    """The index of the bucket: 1, 2, 3, 4, 5-6, 7-8, 9-12, 13-16, 17-24 and so on."""
    dropped_bits = max(0, (size - 1).bit_length() - 2)
    return 2 * dropped_bits + ((size - 1) >> dropped_bits)


class Load(NamedTuple):
    """A bucket of batch size, and one of mean context length: under 512, then each doubling."""

    batch: int
    context: int

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Load":
        return cls(batch_bucket(len(lengths)), (sum(lengths) // len(lengths) // 512).bit_length())


@dataclass(frozen=True)
class Round:
    """A decode round as it was launched. Its time and acceptance arrive later."""

    depth: int
    # None if the threshold chose the depth. The policy learns nothing from such a round.
    load: Load | None = None


class Schedule:
    """`decide` gives a depth and the rounds to keep it for. Every rank asks at the same rounds."""

    def __init__(self, decide: Callable[[Load], tuple[int, int]], threshold: int | None) -> None:
        self._decide = decide
        self._threshold = threshold
        self._load: Load | None = None
        self._depth = self._rounds_left = 0

    def next_round(self, lengths: Sequence[int]) -> Round:
        if self._threshold is not None and len(lengths) > self._threshold:
            self._load = None
            return Round(0)
        load = Load.of(lengths)
        if load != self._load or not self._rounds_left:
            self._depth, self._rounds_left = self._decide(load)
        self._load = load
        self._rounds_left -= 1
        return Round(self._depth, load)
