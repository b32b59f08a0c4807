"""What a round costs at each depth and load, and how surely that is known."""

import numpy as np

from sgl_eagle.runtime.speculation.policy.depths import Load

# Standard deviations of the log cost of the deepest depth against depth 0: before any measurement,
# and as it drifts over a round.
_UNKNOWN = 0.4
_DRIFT = 0.002
# The correlation of two loads' costs falls by a factor of e over this many bands.
_ALIKE_BANDS = 24
# A comparison that finds a further draft to add less than this share to a round is corrected.
_LEAST_STEP = 0.01
# The standard deviation of one comparison. Any less, and a bad one can stand for good.
_ERROR = 0.05


class Costs:
    """The log time of a round at each depth, less depth 0's: a Kalman filter over differences.

    A machine's speed wanders far more than the ratio of two depths does, so only rounds that ran
    back to back are compared. One filter holds all bands, so that each informs those around it.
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
        self._first_guess = np.log1p(0.15 * depths)
        self._rows: dict[Load, slice] = {}
        self._mean = np.zeros(0)
        self._covariance = np.zeros((0, 0))

    def add(self, load: Load) -> None:
        """Start a band as a blend of the known ones."""
        loads = np.array([*self._rows, load])
        alike = np.exp(-np.abs(loads[:, None] - loads).sum(-1) / _ALIKE_BANDS)
        weights = np.linalg.solve(alike[:-1, :-1], alike[-1, :-1])
        blend = np.kron(weights, np.eye(len(self._shape)))
        mean = blend @ self._mean / weights.sum() if self._rows else self._first_guess
        shared = blend @ self._covariance
        own = shared @ blend.T + (1 - weights @ alike[-1, :-1]) * _UNKNOWN**2 * self._shape
        self._rows[load] = slice(len(self._mean), len(self._mean) + len(mean))
        self._mean = np.concatenate([self._mean, mean])
        self._covariance = np.block([[self._covariance, shared.T], [shared, own]])

    def mean(self, load: Load) -> np.ndarray:
        return self._mean[self._rows[load]].copy()

    def std(self, load: Load, depth: int) -> np.ndarray:
        """The standard deviation of each depth's cost against that of `depth`."""
        covariance = self._covariance[self._rows[load], self._rows[load]]
        own = covariance.diagonal()
        return np.sqrt(np.abs(own + own[depth] - 2 * covariance[depth]))

    def age(self, load: Load, rounds: int) -> None:
        self._covariance[self._rows[load], self._rows[load]] += rounds * _DRIFT**2 * self._shape

    def compare(self, load: Load, first: int, second: int, log_ratio: float) -> None:
        """Rounds at depth `second` took `log_ratio` longer than those at `first` just before."""
        mean, start = self._mean[self._rows[load]], self._rows[load].start
        spread, gain = self._gain(start + first, start + second, _ERROR)
        self._mean += gain * (log_ratio - (mean[second] - mean[first]))
        self._covariance -= np.outer(gain, spread)
        # A step that came out too small is raised, and all that is correlated with it follows.
        for row in range(start + 1, start + len(mean)):
            if (short := _LEAST_STEP - (self._mean[row] - self._mean[row - 1])) > 0:
                self._mean += self._gain(row - 1, row, 0)[1] * short

    def _gain(self, first: int, second: int, error: float) -> tuple[np.ndarray, np.ndarray]:
        """Every row's covariance with the difference of two rows, and how far it follows it."""
        spread = self._covariance[second] - self._covariance[first]
        return spread, spread / (spread[second] - spread[first] + error**2)
