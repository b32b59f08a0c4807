"""Linear layers with weights packed once for oneDNN.

A decode step multiplies a few rows by every weight. `F.linear` repacks the weight on each call,
which costs more than the product; packed, four rows cost about the same as one.
"""

import ctypes

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor, nn

# oneDNN picks a layout from a row count. Any count above 1 gives the one that suits all batches.
_ROWS_HINT = 4
# A smaller weight is read faster than its input can be converted.
_NARROW_FROM = 1 << 18
# oneDNN compiles a kernel for each count of rows, which takes longer than a drafter's product.
_ROW_STEP = 16


def _packable(weight: Tensor) -> bool:
    return torch.backends.mkldnn.is_available() and (
        weight.dtype == torch.float32
        or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def _pack(weight: Tensor, narrow: bool) -> Tensor:
    if narrow and weight.numel() >= _NARROW_FROM and torch.cpu._is_avx512_bf16_supported():
        weight = weight.bfloat16()
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _ROWS_HINT)


def _multiply(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    if packed.dtype != x.dtype:
        rows = len(x)
        narrow = x.to(packed.dtype)
        if rows > _ROW_STEP and rows % _ROW_STEP and x.dim() == 2:
            narrow = nn.functional.pad(narrow, (0, 0, 0, -rows % _ROW_STEP))
        product = _multiply(narrow, packed)[:rows].to(x.dtype)
        return product if bias is None else product + bias
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


class PackedLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _multiply(x, layer.weight, bias)  # type: ignore[arg-type]


class _PackedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _multiply(input, self.weight, self.bias)


def pack_linear_layers(model: nn.Module, is_drafter: bool) -> None:
    """Replace each plain weight by its packed form, so that no second copy can go stale.

    A drafter's rounding cannot change an output, so its large weights are halved where the CPU
    has bfloat16 arithmetic. Reading them is most of a draft step.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, LogitsProcessor):
            layer.narrow_head = is_drafter
        is_fc = is_drafter and name == "model.fc" and type(layer) is nn.Linear
        is_plain = type(getattr(layer, "quant_method", None)) is UnquantizedLinearMethod
        if (is_fc or (isinstance(layer, LinearBase) and is_plain)) and _packable(layer.weight):
            layer.weight = nn.Parameter(_pack(layer.weight, is_drafter), requires_grad=False)
            if is_fc:
                layer.__class__ = _PackedLinear
            else:
                layer.quant_method = PackedLinearMethod()
    # glibc keeps the freed plain weights in its heap unless it is asked to return them.
    ctypes.CDLL(None).malloc_trim(0)


def head_logits(hidden: Tensor, head: nn.Module, narrow: bool) -> Tensor:
    """The output head's product.

    The plain weight stays, because the embedding or a drafter may share it. It is packed on first
    use: a drafter is handed its head after loading. It may be the target's, which must stay exact.
    """
    weight: Tensor = head.weight  # type: ignore[assignment]
    hidden = hidden.to(weight.dtype)
    if not _packable(weight):
        return hidden @ weight.T
    packed = vars(weight).setdefault("packed", {})
    if narrow not in packed:
        packed[narrow] = _pack(weight, narrow)
    return _multiply(hidden, packed[narrow])
