"""Sampled softmax: the few rows of the LM head over which one batch's loss is taken.

The drafter and the target are both normalised over the same candidates. A drafter that matches the
target on every draw matches it on the whole vocabulary, so the loss needs no log-Q correction.
"""

import torch
from torch import Tensor


class CandidateSampler:
    def __init__(self, token_ids: Tensor, token_counts: Tensor, size: int) -> None:
        """`token_counts` is indexed by the target's ids. An unseen token may be drawn too."""
        self._token_ids, self._size = token_ids, min(size, len(token_ids))
        counts = token_counts.to(token_ids.device)
        self._weights = counts[token_ids.clamp(max=len(counts) - 1)] + 1.0

    def draw(self, tokens: Tensor, seed: int) -> Tensor:
        """The rows of all the batch's `tokens`, filled up with others by their frequency."""
        generator = torch.Generator(tokens.device).manual_seed(seed)
        # The smallest of these keys are a weighted sample without replacement.
        keys = torch.empty_like(self._weights).exponential_(generator=generator) / self._weights
        present = torch.isin(self._token_ids, tokens)
        size = max(self._size, int(present.sum()))
        return keys.masked_fill_(present, -1).topk(size, largest=False, sorted=False).indices
