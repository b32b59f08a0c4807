"""The memory of tensors that are made during capture.

All graphs share it, as CUDA graphs share a pool. A block is used again once the captured code drops
its tensor, so a graph's outputs are good only until the next replay of any graph.
"""

import ctypes
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from sgl_eagle.runtime.cpu.memory import lazy_zeros

_SMALLEST_BLOCK = 4096


class GraphMemoryPool:
    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def empty_like(self, tensor: Tensor) -> Tensor:
        needed = tensor.untyped_storage().nbytes()
        size = max(1 << (needed - 1).bit_length(), _SMALLEST_BLOCK)
        free = self._free[size]
        block = free.pop() if free else lazy_zeros([size], torch.uint8)
        self._blocks[block.data_ptr()] = block
        # The lease lives for as long as any view of the new tensor.
        lease = (ctypes.c_char * size).from_address(block.data_ptr())
        weakref.finalize(lease, free.append, block)
        leased = torch.frombuffer(lease, dtype=tensor.dtype)
        return leased.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def address_of(self, tensor: Tensor) -> Tensor:
        """What a graph keeps of a tensor: its place in memory, without holding a pool block."""
        if tensor.is_mkldnn:
            return tensor
        block = self._blocks.get(tensor.untyped_storage().data_ptr())
        if block is None:
            return tensor.detach()
        return block.view(tensor.dtype).as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._blocks
