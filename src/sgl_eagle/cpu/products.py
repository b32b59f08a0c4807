"""Products with a weight that was packed once.

A decode step multiplies a few rows by every weight. `F.linear` repacks the weight on each call,
which costs more than the product; packed, four rows cost about the same as one.
"""

import torch
from torch import Tensor, nn

# oneDNN's tensor, or FBGEMM's float16 matrix.
Packed = Tensor | torch.ScriptObject

# oneDNN picks a layout from a row count. Any count above 1 gives the one that suits all batches.
_ROWS_HINT = 4
# A smaller weight is read faster than its input can be converted.
_NARROW_FROM = 1 << 18
# oneDNN compiles a kernel for each count of rows, which takes longer than a drafter's product.
_ROW_STEP = 16


def packable(weight: Tensor) -> bool:
    return torch.backends.mkldnn.is_available() and (
        weight.dtype == torch.float32
        or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def pack(weight: Tensor, narrow: bool) -> Packed:
    """With `narrow`, a large weight is rounded to 16 bits, as reading it is most of a product."""
    weight = weight.detach()
    if narrow and weight.numel() >= _NARROW_FROM:
        if torch.cpu._is_avx512_bf16_supported():
            weight = weight.bfloat16()
        elif weight.dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm"):
            # FBGEMM widens each value as it reads it, which needs only AVX2.
            return torch.ops.quantized.linear_prepack_fp16(weight, None)
    return torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_HINT)


def multiply(x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    if not isinstance(packed, Tensor):
        product = torch.ops.quantized.linear_dynamic_fp16(x, packed)
    elif packed.dtype == x.dtype:
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    else:
        rows, narrow = len(x), x.to(packed.dtype)
        if rows > _ROW_STEP and rows % _ROW_STEP and x.dim() == 2:
            narrow = nn.functional.pad(narrow, (0, 0, 0, -rows % _ROW_STEP))
        product = multiply(narrow, packed)[:rows].to(x.dtype)
    return product if bias is None else product + bias
