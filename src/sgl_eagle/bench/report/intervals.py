"""Ratios with confidence intervals. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
FASTER, SLOWER, NOISE, UNKNOWN = "faster", "slower", "within noise", "too few repeats"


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
        return FASTER if self.low > 1 else SLOWER if self.high < 1 else NOISE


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
    margin = stdtrit(repeats - 1, (1 + CONFIDENCE) / 2) * standard_error
    return Estimate(*np.exp([centre, centre - margin, centre + margin]).round(9).tolist())
