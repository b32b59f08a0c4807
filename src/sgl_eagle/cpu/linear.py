"""Linear layers with weights packed once for oneDNN.

A decode step multiplies a few rows by every weight. `F.linear` repacks the weight on each call,
which costs more than the product; packed, four rows cost about the same as one.
"""

import ctypes

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor, nn

# oneDNN picks a layout from a row count. Any count above 1 gives the one that suits all batches.
_ROWS_HINT = 4


def _packable(weight: Tensor) -> bool:
    return torch.backends.mkldnn.is_available() and (
        weight.dtype == torch.float32
        or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _ROWS_HINT)


def _multiply(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


class PackedLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _multiply(x, layer.weight, bias)  # type: ignore[arg-type]


def pack_linear_layers(model: nn.Module) -> None:
    """Replace each plain weight by its packed form, so that no second copy can go stale."""
    for layer in model.modules():
        if (
            isinstance(layer, LinearBase)
            and type(layer.quant_method) is UnquantizedLinearMethod
            and _packable(layer.weight)
        ):
            layer.weight = nn.Parameter(_pack(layer.weight), requires_grad=False)
            layer.quant_method = PackedLinearMethod()
    # glibc keeps the freed plain weights in its heap unless it is asked to return them.
    ctypes.CDLL(None).malloc_trim(0)


def head_logits(hidden: Tensor, head: nn.Module) -> Tensor:
    """The output head's product.

    The plain weight stays, because the embedding or a drafter may share it. It is packed on first
    use: a drafter is handed its head after loading.
    """
    weight: Tensor = head.weight  # type: ignore[assignment]
    hidden = hidden.to(weight.dtype)
    if not _packable(weight):
        return hidden @ weight.T
    if not hasattr(weight, "packed"):
        weight.packed = _pack(weight)  # type: ignore[attr-defined]
    return _multiply(hidden, weight.packed)  # type: ignore[attr-defined]
