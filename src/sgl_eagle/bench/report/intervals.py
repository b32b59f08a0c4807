"""Ratios with confidence intervals. Pure."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, stdtrit

CONFIDENCE = 0.95
FASTER, SLOWER, NOISE, UNKNOWN = "faster", "slower", "within noise", "too few repeats"
NOT_ENOUGH = "not enough repeats to tell"
# Two repeats give one difference, so the width of their interval is itself a matter of luck.
MIN_REPEATS = 3
# An interval that holds 1 and reaches beyond this factor of its ratio could hide any real gain.
RESOLUTION = 1.25
# The next run's spread may be larger, so advice on repeats aims at a narrower interval.
_ADVISED_RESOLUTION = 1.15
_FEWEST_ADVISED = 6


@dataclass(frozen=True)
class Estimate:
    value: float
    # None if there is too little data for an interval.
    low: float | None = None
    high: float | None = None

    @property
    def verdict(self) -> str:
        """What the interval shows, if the estimate is a ratio of throughputs."""
        if self.low is None or self.high is None:
            return UNKNOWN
        if self.low <= 1 <= self.high:
            return NOISE if self.high <= RESOLUTION * self.value else UNKNOWN
        return FASTER if self.low > 1 else SLOWER

    def within(self, least: float, most: float) -> "Estimate":
        """The interval, less what the figure cannot be. That leaves its confidence as it is.

        A value beyond the bounds was miscounted, as under other traffic, and gets no interval.
        """
        if self.low is None or self.high is None or not least <= self.value <= most:
            return Estimate(self.value)
        return Estimate(self.value, max(self.low, least), min(self.high, most))


def _t_quantile(repeats: int) -> float:
    return float(stdtrit(repeats - 1, (1 + CONFIDENCE) / 2))


def repeats_needed(ratio: Estimate, repeats: int) -> int:
    """The repeats that would give a verdict, at the spread that `repeats` gave `ratio`."""
    counts = itertools.count(max(repeats + 1, _FEWEST_ADVISED))
    if ratio.high is None:
        return next(counts)
    deviation = math.log(ratio.high / ratio.value) / _t_quantile(repeats) * math.sqrt(repeats)
    # Few repeats mostly understate the deviation. This makes it as often too high as too low.
    deviation /= math.sqrt(chdtri(repeats - 1, 0.5) / (repeats - 1))
    margin = math.log(_ADVISED_RESOLUTION)
    return next(n for n in counts if _t_quantile(n) * deviation / math.sqrt(n) <= margin)


def ratio_of_sums(
    numerators: Sequence[Sequence[float]], denominators: Sequence[Sequence[float]]
) -> Estimate | None:
    """The product of the numerators' sums, over that of the denominators'. None if one is 0.

    Every column has an item for each repeat. The confidence interval is Student's t, on the
    jackknife standard error of the logarithm. Leaving out a whole repeat keeps its cells paired,
    so what they share (their prompts, the machine's speed at the time) cancels. A bootstrap
    interval is too narrow with few repeats.
    """
    columns = np.array([*numerators, *denominators], dtype=float)
    signs = np.array([1] * len(numerators) + [-1] * len(denominators))
    totals, repeats = columns.sum(1), columns.shape[1]
    if not (totals > 0).all():
        return None
    centre = signs @ np.log(totals)
    without_one = totals[:, None] - columns
    if not (without_one > 0).all():
        return Estimate(float(np.exp(centre)))
    standard_error = np.sqrt((repeats - 1) * np.var(signs @ np.log(without_one)))
    margin = _t_quantile(repeats) * standard_error
    return Estimate(*np.exp([centre, centre - margin, centre + margin]).round(9).tolist())
