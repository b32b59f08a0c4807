"""What a round costs at each depth and load, with its standard deviation."""

from collections.abc import Sequence

import numpy as np

from sgl_eagle.runtime.speculation.policy.depths import Load, RoundShape

# Standard deviations of the deepest depth's log cost against depth 0: that of the prior, and that
# of the process noise of one round.
_PRIOR_STD = 0.4
_PROCESS_STD = 0.002
# The correlation of two loads' costs falls by a factor of e over this many buckets.
_CORRELATION_LENGTH = 24
# One more draft adds at least this much to a round's log time, whatever a comparison finds.
_MIN_STEP = 0.01
# The standard deviation of one comparison. With less, one bad comparison can stand for good.
_MEASUREMENT_STD = 0.05
# That of a comparison with a run too short for a median to drop its first round or a stall.
_SHORT_RUN_STD = 0.15
# The prior: what a verified draft and a drafter's step each add to a plain round's time.
_ROW_COST, _STEP_COST = 0.05, 0.1


class CostEstimator:
    """The log time of a round at each arm, less depth 0's: a Kalman filter over differences.

    A machine's speed wanders far more than the ratio of two depths does, so only rounds that ran
    back to back are compared. One filter holds all buckets, so each informs its neighbours.
    """

    def __init__(self, arms: Sequence[RoundShape]) -> None:
        depths, steps, is_wide = np.array(arms).T
        deepest = depths[is_wide == 0].max()
        # A wide arm is an ordinary one plus rows, over which log time grows with the logarithm.
        ordinary = np.where(steps > 0, steps, np.minimum(depths, deepest))
        widening = np.log((1 + depths) / (1 + np.minimum(depths, deepest)))
        share = (ordinary + np.minimum(depths, deepest)) / (2 * deepest) + widening
        # The covariance has a term for drafting at all, one linear in depth, and a random walk over
        # the steps. So measuring one depth informs the others, but least of all depth 0.
        drafts = np.sign(depths)
        self._depth_covariance = (
            0.4 * np.outer(drafts, drafts)
            + 0.45 * np.outer(share, share)
            + 0.15 * np.minimum.outer(share, share)
            + 0.15 * np.minimum.outer(widening, widening)
        )
        self._prior_mean = np.log1p(_ROW_COST * depths + _STEP_COST * steps)
        # Each pair is an arm, and one that does all that it does and more.
        self._ordered_pairs = [
            (cheaper, dearer)
            for dearer, shape in enumerate(arms)
            for cheaper, other in enumerate(arms[:dearer])
            if other.steps <= shape.steps and (shape.is_wide or cheaper == dearer - 1)
        ]
        self._rows: dict[Load, slice] = {}
        self._mean = np.zeros(0)
        self._covariance = np.zeros((0, 0))

    def add(self, load: Load) -> None:
        """Add a bucket's rows to the state, by Gaussian process regression on the known ones."""
        loads = np.array([*self._rows, load])
        correlation = np.exp(-np.abs(loads[:, None] - loads).sum(-1) / _CORRELATION_LENGTH)
        weights = np.linalg.solve(correlation[:-1, :-1], correlation[-1, :-1])
        regression = np.kron(weights, np.eye(len(self._depth_covariance)))
        mean = regression @ self._mean / weights.sum() if self._rows else self._prior_mean
        cross = regression @ self._covariance
        unexplained = 1 - weights @ correlation[-1, :-1]
        own = cross @ regression.T + unexplained * _PRIOR_STD**2 * self._depth_covariance
        self._rows[load] = slice(len(self._mean), len(self._mean) + len(mean))
        self._mean = np.concatenate([self._mean, mean])
        self._covariance = np.block([[self._covariance, cross.T], [cross, own]])

    def mean(self, load: Load) -> np.ndarray:
        return self._mean[self._rows[load]].copy()

    def std(self, load: Load, arm: int) -> np.ndarray:
        """The standard deviation of each arm's cost against that of `arm`."""
        covariance = self._covariance[self._rows[load], self._rows[load]]
        variance = covariance.diagonal()
        return np.sqrt(np.abs(variance + variance[arm] - 2 * covariance[arm]))

    def age(self, load: Load, rounds: int) -> None:
        rows = self._rows[load]
        self._covariance[rows, rows] += rounds * _PROCESS_STD**2 * self._depth_covariance

    def compare(
        self, load: Load, first: int, second: int, log_ratio: float, is_short: bool = False
    ) -> None:
        """Rounds at arm `second` took `log_ratio` longer than those at `first` just before."""
        mean, start = self._mean[self._rows[load]], self._rows[load].start
        noise_std = _SHORT_RUN_STD if is_short else _MEASUREMENT_STD
        cross, gain = self._kalman_gain(start + first, start + second, noise_std)
        self._mean += gain * (log_ratio - (mean[second] - mean[first]))
        self._covariance -= np.outer(gain, cross)
        # A step below the minimum is raised by a noiseless update, so correlated rows follow it.
        for cheaper, dearer in self._ordered_pairs:
            if (shortfall := _MIN_STEP - (mean[dearer] - mean[cheaper])) > 0:
                self._mean += self._kalman_gain(start + cheaper, start + dearer, 0)[1] * shortfall

    def _kalman_gain(
        self, first: int, second: int, noise_std: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Every row's covariance with the difference of two rows, and its Kalman gain."""
        cross = self._covariance[second] - self._covariance[first]
        return cross, cross / (cross[second] - cross[first] + noise_std**2)
