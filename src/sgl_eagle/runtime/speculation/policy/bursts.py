"""The tail penalty: what drafting costs a burst of requests, which no single round shows.

Requests that start together and run to the same token limit would end together. Drafting spreads
them out, and the stragglers then run in small batches. So a burst gains less than its rounds do.
"""

import math
from collections.abc import Iterable, Mapping
from statistics import median_low

# The penalty per draft grows with each doubling of the burst, up to a cap. Both are fitted to
# simulated bursts on the cost curves of a CPU and of GPUs.
_PENALTY_PER_DOUBLING = 0.015
_MAX_PENALTY = 0.06
# Requests end together if plain decoding would end them within this many rounds of the median.
_TOGETHER_ROUNDS = 4
# The share of requests that run to their token limit is a moving average over this many.
_WINDOW_REQUESTS = 64


class Bursts:
    """Detects a batch whose requests would reach their token limits together."""

    def __init__(self, deepest: int) -> None:
        # A request that ends with at most this many tokens left has reached its limit. It is two
        # rounds' worth, because under the overlap scheduler a request's count is a round behind.
        self._last_round_tokens = 2 * (deepest + 1)
        self._round = 0
        self._left: Mapping[str, int] = {}
        self._plain_ends: dict[str, int] = {}  # the round in which plain decoding hits each limit
        self._ended = 0
        self._share_at_limit = 0.0

    def all_new(self, requests: Iterable[str]) -> bool:
        """Whether none of these was in the last round that was recorded."""
        return self._left.keys().isdisjoint(requests)

    def record(self, left: Mapping[str, int]) -> None:
        """`left` has the tokens that each request of a round may still write."""
        self._round += 1
        if left.keys() != self._left.keys():
            for request in self._left:
                if request not in left:
                    self._record_end(self._left[request] <= self._last_round_tokens)
            self._plain_ends = {
                request: self._plain_ends.get(request, self._round + tokens)
                for request, tokens in left.items()
            }
        self._left = left

    def _record_end(self, at_limit: bool) -> None:
        self._ended = min(self._ended + 1, _WINDOW_REQUESTS)
        self._share_at_limit += (at_limit - self._share_at_limit) / self._ended

    def tail_penalty(self) -> float:
        """The share of its speed that the current batch will lose as it drains, per draft."""
        ends = self._plain_ends.values()
        middle = median_low(ends)
        together = sum(abs(end - middle) <= _TOGETHER_ROUNDS for end in ends)
        if 2 * together <= len(ends):
            return 0
        penalty = min(_PENALTY_PER_DOUBLING * math.log2(together), _MAX_PENALTY)
        return self._share_at_limit * penalty
