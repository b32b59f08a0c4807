"""GEMMs with a weight that was packed once. `F.linear` would repack it on each call."""

import torch
from torch import Tensor

from sgl_eagle.runtime.cpu.kernels import gemm

# oneDNN picks a layout from a row count. Any count above 1 gives the one that suits all batches.
_ROWS_HINT = 4
# A smaller weight stays in the CPU's cache, so it gains nothing from being quantized.
_MIN_QUANTIZED_NUMEL = 1 << 18


def packable(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


class PackedWeight:
    """A float32 model's GEMMs run on our kernel, and a bfloat16 model's on oneDNN.

    A large float32 weight is quantized to `stored`, as reading it is most of a GEMM's time.
    """

    def __init__(self, weight: Tensor, stored: torch.dtype = torch.float32) -> None:
        weight, self._outputs = weight.detach(), len(weight)
        self._scales: Tensor | None = None
        if weight.dtype == torch.bfloat16:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_HINT)
        elif stored == torch.int8 and weight.numel() >= _MIN_QUANTIZED_NUMEL:
            scales = weight.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
            self._packed = gemm.pack((weight / scales).round_().to(torch.int8))
            self._scales = gemm.pack(scales)
        else:
            self._packed = gemm.pack(
                weight.to(stored) if weight.numel() >= _MIN_QUANTIZED_NUMEL else weight
            )

    def __call__(self, x: Tensor, bias: Tensor | None = None, first: int = 0) -> Tensor:
        """The output columns from `first` on. `bias` covers only those columns."""
        if self._packed.is_mkldnn:
            out = torch.ops.mkldnn._linear_pointwise(x, self._packed, None, "none", [], "")
            out = out[..., first:]
        elif x.dim() != 2:
            out = self(x.reshape(-1, x.shape[-1]), first=first).unflatten(0, x.shape[:-1])
        elif first or self._outputs % gemm.PANEL:
            panel, spare = divmod(first, gemm.PANEL)
            scales = None if self._scales is None else self._scales[panel:]
            out = gemm.gemm(x, self._packed[panel:], scales)
            out = out[:, spare : spare + self._outputs - first]
        else:
            out = gemm.gemm(x, self._packed, self._scales)
        return out.contiguous() if bias is None else out + bias
