"""The expected tokens per round at each depth, estimated from the drafts that were accepted."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

# Old drafts lose weight exponentially over this many rounds, or sooner if this many new drafts
# replace them.
_WINDOW_ROUNDS = 400
_WINDOW_DRAFTS = 2000


class AcceptanceEstimator:
    """The acceptance rate at each draft position, given that the drafts before it were accepted."""

    def __init__(self, deepest: int) -> None:
        self._rate = np.full(deepest, 0.6)
        self._samples = np.full(deepest, 2.0)  # the effective sample size of each rate

    def as_prior(self) -> Self:
        """A weakly held copy, from which another bucket's estimate starts."""
        prior = copy.deepcopy(self)
        prior._samples = np.minimum(self._samples, 16)
        return prior

    def age(self, rounds: int) -> None:
        # Only the sample size decays and the rate stays, so age alone never changes the best depth.
        self._samples = np.maximum(self._samples * np.exp(-rounds / _WINDOW_ROUNDS), 2)

    def record(self, depth: int, accepted: Sequence[int]) -> None:
        """`accepted` has each request's number of accepted drafts in one round."""
        tried = len(accepted)
        for position in range(depth):
            passed = tried - accepted.count(position)
            samples = self._samples[position] + tried
            self._rate[position] += (passed - tried * self._rate[position]) / samples
            self._samples[position] = min(samples, _WINDOW_DRAFTS)
            tried = passed

    def log_tokens(self, z_score: float = 0) -> np.ndarray:
        """Log expected tokens a round by depth, with each rate `z_score` standard errors higher."""
        rate, samples = self._rate, self._samples
        standard_error = np.sqrt((rate * (1 - rate) + 1 / samples) / samples)
        survival = np.minimum(rate + z_score * standard_error, 1).cumprod()
        return np.log(np.concatenate([[1], survival]).cumsum())
