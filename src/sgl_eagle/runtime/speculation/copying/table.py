"""The tokens of the requests that are drafted for, in a table on the device.

A lookup writes its round's tokens, so a row stays current from one lookup to the next. After any
other pass, the row is filled from the request's own tokens on the host. That one rule covers
prefix hits, chunked and mixed prefills, retraction and rounds above the threshold, and none of
them pays for copying.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sglang.srt.utils import is_pin_memory_available
from torch import Tensor

# Under overlap the host lacks the tokens of the round in flight. If that round adds one token, it
# is the root, which the lookup gets from the device. Otherwise their places must hold no token of
# the row's last owner, so an upload blanks this many beyond its own, which exceeds any round.
_BLANKS = 256


@dataclass
class TableRow:
    index: int
    # The leading tokens that came from the host, and whether the lookups have added all the rest.
    uploaded: int = 0
    is_current: bool = False
    # The length of the match that the request was last known to be continuing, or 0.
    run: int = 0


def upload(destination: Tensor, values: np.ndarray) -> None:
    """Copy to the device without waiting for it."""
    source = torch.from_numpy(values)
    pinned = is_pin_memory_available(destination.device.type)
    destination.copy_(source.pin_memory() if pinned else source, non_blocking=True)


class TokenTable:
    """A row for each request of the latest lookup. SGLang's slots would be far more rows."""

    def __init__(self, rows: int, width: int, vocabulary: int, device: str) -> None:
        self.tokens = torch.empty((rows, width), dtype=torch.int32, device=device)
        self._vocabulary = vocabulary
        self._rows: dict[Any, TableRow] = {}

    def runs(self, requests: Sequence[Any]) -> list[int]:
        return [row.run if (row := self._rows.get(request)) else 0 for request in requests]

    def note_pass(self, requests: Sequence[Any]) -> None:
        """These requests ran without a lookup."""
        for request in requests:
            if row := self._rows.get(request):
                row.is_current, row.run = False, 0

    def rows_for(self, requests: Sequence[Any]) -> list[TableRow]:
        """Current rows for a lookup. Any other request loses its row."""
        kept = {request: self._rows[request] for request in requests if request in self._rows}
        taken = {row.index for row in kept.values()}
        free = (index for index in range(len(self.tokens)) if index not in taken)
        self._rows = {request: kept.get(request) or TableRow(next(free)) for request in requests}
        for request, row in self._rows.items():
            if not row.is_current:
                self._fill(row, request.origin_input_ids, request.output_ids)
        return [*self._rows.values()]

    def _fill(self, row: TableRow, prompt: Sequence[int], output: Sequence[int]) -> None:
        # A retraction drops the output of a request that came as embeddings.
        start = row.uploaded if row.uploaded <= len(prompt) + len(output) else 0
        parts = prompt[start:], output[max(start - len(prompt), 0) :], [-1] * _BLANKS
        tokens = np.concatenate([np.asarray(part, dtype=np.int64) for part in parts])
        # Media placeholders lie outside the vocabulary, and a draft of one would crash the target.
        tokens[tokens >= self._vocabulary] = -1
        destination = self.tokens[row.index, start : start + len(tokens)]
        upload(destination, tokens[: len(destination)].astype(np.int32))
        row.uploaded, row.is_current = len(prompt) + len(output), True
