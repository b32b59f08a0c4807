"""The few rows of the head over which one batch's loss is taken.

The drafter and the target are both normalised over the same tokens. A drafter that matches the
target on every shortlist matches it on the whole vocabulary, so the draw needs no correction.
"""

import torch
from torch import Tensor


class Shortlist:
    def __init__(self, token_ids: Tensor, uses: Tensor, count: int) -> None:
        """`uses` counts each of the target's tokens in the data. An unseen one may be drawn too."""
        self._token_ids, self._count = token_ids, min(count, len(token_ids))
        self._weights = uses.to(token_ids.device)[token_ids.clamp(max=len(uses) - 1)] + 1.0

    def draw(self, tokens: Tensor, seed: int) -> Tensor:
        """The rows of all the batch's `tokens`, filled up with others by their frequency."""
        generator = torch.Generator(tokens.device).manual_seed(seed)
        waits = torch.empty_like(self._weights).exponential_(generator=generator) / self._weights
        present = torch.isin(self._token_ids, tokens)
        count = max(self._count, int(present.sum()))
        return waits.masked_fill_(present, -1).topk(count, largest=False, sorted=False).indices
