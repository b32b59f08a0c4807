"""The depths that a server may draft at, and which one each round gets.

Nothing here reads a clock or a device, so tensor-parallel ranks take the same steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

# Why a round has its depth. docs/speculation.md explains each.
Reason = Literal["fastest", "trial", "measuring", "threshold", "context_end", "fixed"]


def candidate_depths(deepest: int, auto: bool) -> list[int]:
    return list(range(deepest + 1)) if auto else [0, deepest]


class RoundShape(NamedTuple):
    """What a decode round does for each request."""

    # The drafts that the target verifies.
    depth: int
    # The drafts that the drafter makes. Copies may replace them, and fill the rest.
    steps: int
    # Whether it is deeper than --speculative-num-steps.
    is_wide: bool = False


def policy_arms(deepest: int, wide: Sequence[int] = (), drafter: bool = True) -> list[RoundShape]:
    """Arm d is depth d, up to `deepest`. The wide arms follow.

    A drafter's first draft comes from its extend pass, so with one step it runs no other pass.
    """
    arms = [RoundShape(depth, depth * drafter) for depth in range(deepest + 1)]
    choices = sorted({1, deepest}) if drafter else [0]
    return arms + [RoundShape(depth, steps, True) for depth in wide for steps in choices]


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


class Decision(NamedTuple):
    """An index into `policy_arms`, and the rounds to keep it for."""

    arm: int
    rounds: int
    is_trial: bool = False
    # Whether the load is new, so that the arm rests on other loads' costs.
    is_guess: bool = False

    @property
    def reason(self) -> Reason:
        return "trial" if self.is_trial else "measuring" if self.is_guess else "fastest"


@dataclass(frozen=True)
class Round:
    """A decode round as it was launched. Its time and acceptance arrive later."""

    arm: int
    # None if the threshold chose the arm. The policy learns nothing from such a round.
    load: Load | None = None
    reason: Reason = "threshold"


class Schedule:
    """Keeps each decision while it holds. Every rank asks `decide` at the same rounds."""

    def __init__(
        self, arms: Sequence[RoundShape], decide: Callable[[Load], Decision], threshold: int | None
    ) -> None:
        self._arms = arms
        self._decide = decide
        self.threshold = threshold
        self._load: Load | None = None
        self._decision = Decision(0, 0)
        self._rounds_left = self._copying = 0
        # The consecutive rounds at the current load and arm.
        self.streak = 0

    def _holds(self, load: Load, copying: int, wide_limit: int) -> bool:
        """A trial outlasts a change in copying, so that it can be timed, unless it is wide."""
        shape = self._arms[self._decision.arm]
        if load != self._load or not self._rounds_left:
            return False
        if shape.is_wide:
            return copying >= self._copying and shape.depth <= wide_limit
        return copying == self._copying or self._decision.is_trial

    def next_round(self, lengths: Sequence[int], copying: int = 0, wide_limit: int = 0) -> Round:
        """`copying` is the batch's `copy_level`, and `wide_limit` its deepest wide round."""
        if self.threshold is not None and len(lengths) > self.threshold:
            self._load = None
            return Round(0)
        load, arm_before = Load.of(lengths), self._decision.arm
        if load != self._load:
            self.streak = 0
        if not self._holds(load, copying, wide_limit):
            self._decision = self._decide(load)
            self._rounds_left, self._copying = self._decision.rounds, copying
        self._load = load
        self._rounds_left -= 1
        self.streak = 1 + self.streak * (self._decision.arm == arm_before)
        return Round(self._decision.arm, load, self._decision.reason)
