"""What each kernel declares, so that it can be checked, compiled and timed like the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shape:
    """The sizes of a target and its drafter, on one tensor-parallel rank."""

    name: str
    vocabulary: int
    draft_vocabulary: int
    hidden: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype = torch.bfloat16


@dataclass(frozen=True)
class Kernel:
    """`launch` and `reference` take the same arguments, and return every tensor that they write."""

    name: str
    launch: Callable[..., Tensor | tuple[Tensor, ...]]
    reference: Callable[..., Tensor | tuple[Tensor, ...]]
    # Seeded arguments for a batch of that many requests.
    example: Callable[[Shape, int, torch.device], tuple[Any, ...]]
    # What one call with those arguments reads and writes.
    bytes_moved: Callable[..., int]
    # More arguments to check and compile, for branches and types that `example` does not reach.
    hard_cases: Callable[[Shape, torch.device], Iterable[tuple[Any, ...]]] = lambda *_: ()
