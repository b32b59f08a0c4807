"""SGLang's linear layers and output head, over packed weights."""

import ctypes
from functools import partial

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor, nn

from sgl_eagle.cpu.products import Packed, multiply, pack, packable


class PackedLinearMethod(UnquantizedLinearMethod):
    def __init__(self, packed: Packed) -> None:
        super().__init__()
        self._packed = packed

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(x, self._packed, bias)


def pack_linear_layers(model: nn.Module, is_drafter: bool) -> None:
    """A drafter's rounding cannot change an output, so its weights are packed narrow."""
    for name, layer in model.named_modules():
        if isinstance(layer, LogitsProcessor):
            layer.narrow_head = is_drafter
        is_fc = is_drafter and name == "model.fc" and type(layer) is nn.Linear
        is_plain = type(getattr(layer, "quant_method", None)) is UnquantizedLinearMethod
        if (is_fc or (isinstance(layer, LinearBase) and is_plain)) and packable(layer.weight):
            packed = pack(layer.weight, is_drafter)
            # SGLang reads the weight's shape and type, so only a tensor can replace it.
            if isinstance(packed, Tensor):
                layer.weight = nn.Parameter(packed, requires_grad=False)
            if is_fc:
                layer.forward = partial(multiply, packed=packed, bias=layer.bias)
            else:
                layer.quant_method = PackedLinearMethod(packed)
    # glibc keeps the freed plain weights in its heap unless it is asked to return them.
    ctypes.CDLL(None).malloc_trim(0)


def head_logits(hidden: Tensor, head: nn.Module, narrow: bool) -> Tensor:
    """The output head's product.

    The plain weight stays, because the embedding or a drafter may share it. It is packed on first
    use: a drafter is handed its head after loading. It may be the target's, which must stay exact.
    """
    weight: Tensor = head.weight  # type: ignore[assignment]
    hidden = hidden.to(weight.dtype)
    if not packable(weight):
        return hidden @ weight.T
    packed = vars(weight).setdefault("packed", {})
    if narrow not in packed:
        packed[narrow] = pack(weight, narrow)
    return multiply(hidden, packed[narrow])
