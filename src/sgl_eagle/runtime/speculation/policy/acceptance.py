"""The tokens that a round gives at each depth, and how surely the depth policy knows it."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

# Acceptance is forgotten over this many rounds, or sooner if this many new drafts replace it.
_MEMORY_ROUNDS = 400
_MEMORY_DRAFTS = 2000


class AcceptanceEstimator:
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
