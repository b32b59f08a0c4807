"""Fused RMSNorm and concatenation of up to three inputs, the first after an embedding lookup.

An EAGLE-3 drafter does this twice before its K and V: to the target's hidden states, then to the
next token's embedding and the projected state. Unfused, each step is a launch of its own.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .support.kernel import Kernel, Shape

MAX_PARTS = 3
# A row is held in registers.
MAX_WIDTH = 16384


def norm_concat(token_ids: Tensor | None, eps: float, *parts: Tensor) -> Tensor:
    """One launch, with no host synchronisation.

    token_ids: [rows] integers, the rows to take from the first input. None takes all, in order.
    parts: each part in turn, as its input [rows, width] and its weight [width]. Rows may be padded.

    Returns [rows, parts * width], computed in float32 and rounded once.
    """
    inputs, weights = parts[::2], parts[1::2]
    rows, width = _check(token_ids, inputs, weights)
    out = inputs[0].new_empty(rows, len(inputs) * width)
    if rows:
        # The kernel always takes three parts. The last is repeated as padding that the grid skips.
        padded = [min(part, len(inputs) - 1) for part in range(MAX_PARTS)]
        block = triton.next_power_of_2(width)
        norm_concat_kernel[(rows, len(inputs))](
            out,
            token_ids,
            *(inputs[part] for part in padded),
            *(weights[part] for part in padded),
            *(inputs[part].stride(0) for part in padded),
            out.stride(0),
            eps,
            WIDTH=width,
            BLOCK=block,
            num_warps=min(max(block // 512, 1), 16),
        )
    return out


def norm_concat_reference(token_ids: Tensor | None, eps: float, *parts: Tensor) -> Tensor:
    """`norm_concat` in torch, on any device."""
    inputs, weights = list(parts[::2]), parts[1::2]
    _, width = _check(token_ids, parts[::2], weights)
    if token_ids is not None:
        inputs[0] = inputs[0][token_ids]
    normed = [
        torch.rms_norm(x.float(), (width,), weight.float(), eps).to(x.dtype)
        for x, weight in zip(inputs, weights, strict=True)
    ]
    return torch.cat(normed, dim=1)


def _check(
    token_ids: Tensor | None, inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...]
) -> tuple[int, int]:
    """Assert the shapes and types that `norm_concat` documents, and return rows and width."""
    assert 1 <= len(inputs) == len(weights) <= MAX_PARTS, f"{len(inputs)} parts, not 1 to 3"
    first = inputs[0]
    rows, width = len(first if token_ids is None else token_ids), first.shape[1]
    assert width <= MAX_WIDTH, f"rows are {width} wide, and the most is {MAX_WIDTH}"
    assert token_ids is None or token_ids.is_contiguous(), "token ids must be contiguous"
    for part, (x, weight) in enumerate(zip(inputs, weights, strict=True)):
        found = (tuple(x.shape), tuple(weight.shape), x.dtype, weight.dtype)
        expected = ((rows if part else len(first), width), (width,), first.dtype, weights[0].dtype)
        assert found == expected, f"part {part}: found {found}, expected {expected}"
        assert not rows or x.stride(1) == weight.stride(0) == 1, f"part {part} is not in rows"
    return rows, width


@triton.jit
def norm_concat_kernel(
    out_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    third_ptr: tl.tensor,
    first_weight_ptr: tl.tensor,
    second_weight_ptr: tl.tensor,
    third_weight_ptr: tl.tensor,
    first_stride: tl.tensor,
    second_stride: tl.tensor,
    third_stride: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each part of each row."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if part == 0:
        source = row if token_ids_ptr is None else tl.load(token_ids_ptr + row).to(tl.int64)
        x_ptr, weight_ptr = first_ptr + source * first_stride, first_weight_ptr
    elif part == 1:
        x_ptr, weight_ptr = second_ptr + row * second_stride, second_weight_ptr
    else:
        x_ptr, weight_ptr = third_ptr + row * third_stride, third_weight_ptr
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    x = tl.load(x_ptr + columns, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=mask).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    tl.store(out_ptr + row * out_stride + part * WIDTH + columns, normed, mask=mask)


def _example(shape: Shape, requests: int, device: torch.device) -> tuple[Any, ...]:
    """An embedding and a hidden state. The table is cut short, as unread rows cost nothing."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(shape.vocabulary, 1024)
    token_ids = torch.randint(vocabulary, (requests,), generator=generator)
    sizes = [(vocabulary, shape.hidden), (shape.hidden,), (requests, shape.hidden), (shape.hidden,)]
    parts = (torch.randn(size, generator=generator).to(device, shape.dtype) for size in sizes)
    return token_ids.to(device), 1e-5, *parts


def _hard_cases(shape: Shape, device: torch.device) -> Iterator[tuple]:
    """The hidden states of three of the target's layers, with no embedding."""
    _, eps, rows, weight, *_ = _example(shape, 2, device)
    layers = rows.repeat(1, 3)[:2].chunk(3, dim=1)
    yield (None, eps, *(tensor for layer in layers for tensor in (layer, weight)))


def _bytes_moved(token_ids: Tensor | None, eps: float, *parts: Tensor) -> int:
    rows, _ = _check(token_ids, parts[::2], parts[1::2])
    ids = 0 if token_ids is None else token_ids.nbytes
    return ids + (2 * rows + 1) * sum(weight.nbytes for weight in parts[1::2])


KERNEL = Kernel(
    "norm_concat", norm_concat, norm_concat_reference, _example, _bytes_moved, _hard_cases
)
