"""What copy drafts are worth, measured on every lookup, whether or not its copy was verified.

A round's tokens show how far the copy was right, even if the drafter's chain or nothing was
verified. So copies need no trials. Every rank keeps these estimates and must draft alike, so all
that `min_match` and `copy_level` depend on is plain Python arithmetic.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from sgl_eagle.runtime.speculation.policy.depths import RoundShape, batch_bucket

# A request whose last tokens match this many earlier ones counts as copying.
COPYING_MATCH = 4
# An estimate starts as this many samples of its prior, and is a moving average over this many.
_PRIOR_SAMPLES, _WINDOW = 8, 256
# What is derived from the estimates is kept for this many rounds.
_REFRESH_ROUNDS = 8


class Lookup(NamedTuple):
    """One request's part of the kernel's report."""

    match: int
    # Where the drafter's chain first differs from the copy, and its token there.
    fork: int
    rival: int
    copied: bool
    copy: Sequence[int]

    @property
    def first_draft(self) -> int:
        """The drafter's, in a round in which it made one."""
        return self.copy[0] if self.fork else self.rival


class CopyForecast(NamedTuple):
    # The share of the batch that is expected to have each length of match.
    shares: np.ndarray
    # The expected tokens a round from a copy, by length of match and depth.
    tokens: np.ndarray


def copy_level(runs: Sequence[int]) -> int:
    """How much of a batch is copying, in coarse steps. A run of 4, 8 or 16 counts 1, 2 or 3."""
    return 4 * sum(min((run // COPYING_MATCH).bit_length(), 3) for run in runs) // len(runs)


class _Rate:
    def __init__(self, prior: float) -> None:
        self.value, self.samples = prior, _PRIOR_SAMPLES

    def add(self, hit: bool) -> None:
        self.samples += self.samples < _WINDOW
        self.value += (hit - self.value) / self.samples


class CopyEstimator:
    def __init__(self, max_match: int, deepest: int) -> None:
        self._max_match, self._deepest = max_match, deepest
        lengths = range(1, max_match + 2 * deepest + 3)
        self._buckets = [0, *(batch_bucket(min(length, max_match)) for length in lengths)]
        # The shortest match of each bucket.
        self._shortest = [self._buckets.index(each, 1) for each in range(self._buckets[-1] + 1)]
        # By bucket: how often the next token is the copy's. Then, where the drafter disagrees,
        # how often each is right. That needs its own count: the drafter gains from a match too.
        self._continues = [_Rate(length / (length + 4)) for length in self._shortest]
        self._copy_wins = [_Rate(0.5 * length / (length + 4)) for length in self._shortest]
        self._drafter_wins = [_Rate(2 / (length + 4)) for length in self._shortest]
        self._drafter_hits = _Rate(0.6)
        # The lengths of match that requests find after a copy has ended.
        self._fresh = [1.0, 1.0, 0.5] + [0.0] * (max_match - 2)
        self._rounds = 0
        self._refresh()

    def _refresh(self) -> None:
        rates = [self._continues[bucket].value for bucket in self._buckets]
        rates[0] = 0
        # Item [m][n] is the chance that a match of m tokens goes on for n more.
        self._survival = [
            [*accumulate(rates[match : match + self._deepest + 1], mul, initial=1.0)]
            for match in range(self._max_match + 2)
        ]
        self._tokens = np.array(self._survival[:-1]).cumsum(1)
        self._min_match: dict[RoundShape, int] = {}
        if (total := sum(self._fresh)) > _WINDOW:
            self._fresh = [count * _WINDOW / total for count in self._fresh]

    def record(
        self,
        steps: int,
        lookups: Sequence[Lookup],
        outputs: Sequence[Sequence[int]],
        runs: Sequence[int],
    ) -> list[int]:
        """Takes each request's lookup, new tokens and run before the round. Returns the new runs.

        A run is the length of a match that is known to go on to the newest token, or else 0.
        """
        after = [self._record(steps, *each) for each in zip(lookups, outputs, runs, strict=True)]
        self._rounds += 1
        if self._rounds % _REFRESH_ROUNDS == 0:
            self._refresh()
        return after

    def _record(self, steps: int, lookup: Lookup, output: Sequence[int], run: int) -> int:
        match, fork, rival, _, copy = lookup
        self._fresh[match] += not run
        if steps and output:
            self._drafter_hits.add(output[0] == lookup.first_draft)
        if not match:
            return 0
        for at, token in enumerate(output):
            bucket, is_right = self._buckets[match + at], token == copy[at]
            self._continues[bucket].add(is_right)
            if at == fork < steps:
                self._copy_wins[bucket].add(is_right)
                self._drafter_wins[bucket].add(token == rival)
            if not is_right:
                return 0
        return min(match + len(output), self._max_match)

    def min_match(self, shape: RoundShape) -> int:
        """The match from which a copy gives more tokens than a drafter that disagrees with it."""
        if shape not in self._min_match:
            self._min_match[shape] = self._best_cut(shape) if shape.steps else 1
        return self._min_match[shape]

    def _best_cut(self, shape: RoundShape) -> int:
        chain = sum(accumulate([self._drafter_hits.value] * (shape.steps - 1), mul, initial=1.0))
        cut, gain, best_gain = self._max_match + shape.steps, 0.0, 0.0
        for bucket, length in reversed([*enumerate(self._shortest)]):
            copy, drafter = self._copy_wins[bucket], self._drafter_wins[bucket]
            run = sum(self._survival[length + 1][: shape.depth])
            gain += copy.samples * (copy.value * run - drafter.value * chain)
            if gain > best_gain:
                cut, best_gain = length, gain
        return cut

    def forecast(self, runs: Sequence[int], unseen: int) -> CopyForecast:
        """For the next round. `unseen` bounds the tokens of a round whose result is not in yet."""
        shares = np.zeros(self._max_match + 1)
        for run, count in Counter(runs).items():
            if run:
                shares[min(run + unseen, self._max_match)] += count * self._survival[run][unseen]
        shares /= len(runs)
        fresh = np.array(self._fresh)
        return CopyForecast(shares + (1 - shares.sum()) * fresh / fresh.sum(), self._tokens)
