"""Rows of the drafter's cache that are still to be written.

On a CPU, writing one row costs half as much as writing 64. Nothing reads the drafter's cache while
the server is not drafting, so those rounds leave their rows here.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_WORTH_A_PASS = 64


class Rows(NamedTuple):
    """For each slot: the next token, its position, and the target's states."""

    slots: Tensor
    tokens: Tensor
    positions: Tensor
    states: Tensor


class Backlog:
    def __init__(self) -> None:
        self._parts: list[Rows] = []
        self._count = 0

    @property
    def is_full(self) -> bool:
        return self._count >= _WORTH_A_PASS

    def add(self, rows: Rows) -> None:
        """Keeps a copy, as SGLang may reuse its tensors."""
        self._parts.append(Rows(*(column.clone() for column in rows)))
        self._count += len(rows.slots)

    def take(self) -> Rows | None:
        """Empties the backlog. A slot that was freed and given out again keeps its last row."""
        parts, self._parts, self._count = self._parts, [], 0
        if len(parts) < 2:
            return parts[0] if parts else None
        rows = Rows(*map(torch.cat, zip(*parts, strict=True)))
        _, from_end = np.unique(rows.slots.numpy()[::-1], return_index=True)
        last = torch.from_numpy(len(rows.slots) - 1 - from_end)
        return Rows(*(column[last] for column in rows))
