"""What the depth policy knows, and how surely: what a round costs and the tokens it gives."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

# Standard deviations of the log cost of the deepest depth against depth 0: before any measurement,
# from one band of load to the next, and as it drifts over a round.
_UNKNOWN = 0.4
_NEXT_BAND = 0.2
_DRIFT = 0.002
# Acceptance is forgotten over this many rounds, or sooner if this many new drafts replace it.
_MEMORY_ROUNDS = 400
_MEMORY_DRAFTS = 2000


class Costs:
    """The log time of a round at each depth, up to a constant: a Kalman filter over differences.

    A machine's speed wanders far more than the ratio of two depths does, so only rounds that ran
    back to back are compared.
    """

    def __init__(self, deepest: int) -> None:
        depths = np.arange(deepest + 1)
        share = depths / deepest
        # A cost is one part for drafting at all, one in proportion to depth, and one for each
        # step. So measuring one depth informs the others, but least of all depth 0.
        drafts = np.sign(depths)
        self._shape = (
            0.4 * np.outer(drafts, drafts)
            + 0.45 * np.outer(share, share)
            + 0.15 * np.minimum.outer(share, share)
        )
        self.mean = np.log1p(0.15 * depths)
        self._covariance = _UNKNOWN**2 * self._shape

    def moved(self, bands: int) -> Self:
        """A guess for a load this many bands away."""
        guess = copy.deepcopy(self)
        guess._covariance += min(_UNKNOWN, _NEXT_BAND * bands) ** 2 * self._shape
        return guess

    def age(self, rounds: int) -> None:
        self._covariance += rounds * _DRIFT**2 * self._shape

    def compare(self, first: int, second: int, log_ratio: float, error: float) -> None:
        """A round at depth `second` took this much longer than one at depth `first`."""
        surprise = log_ratio - self.mean[second] + self.mean[first]
        if abs(surprise) > 3 * np.hypot(self.doubt(first)[second], error):
            # The estimate was far off, so those of the other depths may be too.
            self._covariance += min(abs(surprise), _UNKNOWN) ** 2 * self._shape
        spread = self._covariance[second] - self._covariance[first]
        gain = spread / (spread[second] - spread[first] + error**2)
        self.mean += gain * surprise
        self._covariance -= np.outer(gain, spread)

    def doubt(self, depth: int) -> np.ndarray:
        """The standard deviation of each depth's cost against that of `depth`."""
        own = self._covariance.diagonal()
        return np.sqrt(np.abs(own + own[depth] - 2 * self._covariance[depth]))


class Acceptance:
    """The chance that the draft at each position is accepted, given that those before it were."""

    def __init__(self, deepest: int) -> None:
        self._chance = np.full(deepest, 0.6)
        self._drafts = np.full(deepest, 2.0)  # how many the estimate rests on

    def moved(self) -> Self:
        """A guess for other traffic."""
        guess = copy.deepcopy(self)
        guess._drafts = np.minimum(self._drafts, 16)
        return guess

    def age(self, rounds: int) -> None:
        # The estimate stays and only its weight fades, so doubt alone never changes the depth.
        self._drafts = np.maximum(self._drafts * np.exp(-rounds / _MEMORY_ROUNDS), 2)

    def record(self, depth: int, accepted: Sequence[int]) -> None:
        """`accepted` has each request's number of accepted drafts in one round."""
        tried = len(accepted)
        for position in range(depth):
            passed = tried - accepted.count(position)
            drafts = self._drafts[position] + tried
            self._chance[position] += (passed - tried * self._chance[position]) / drafts
            self._drafts[position] = min(drafts, _MEMORY_DRAFTS)
            tried = passed

    def log_tokens(self, optimism: float = 0) -> np.ndarray:
        """Of a round at each depth, with every chance raised by `optimism` standard errors."""
        chance, drafts = self._chance, self._drafts
        error = np.sqrt((chance * (1 - chance) + 1 / drafts) / drafts)
        reached = np.minimum(chance + optimism * error, 1).cumprod()
        return np.log(np.concatenate([[1], reached]).cumsum())
