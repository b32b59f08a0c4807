"""SGLang's linear layers and LM head, over packed weights."""

import ctypes
from functools import partial

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor, nn

from sgl_eagle.runtime.cpu.packing import PackedWeight, packable


class PackedLinearMethod(UnquantizedLinearMethod):
    def __init__(self, packed: PackedWeight) -> None:
        super().__init__()
        self._packed = packed

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._packed(x, bias)

    def apply_from(self, first: int, x: Tensor) -> Tensor:
        """The GEMM's output columns from `first` on, without a bias."""
        return self._packed(x, first=first)


def pack_linear_layers(model: nn.Module, is_drafter: bool) -> None:
    """A drafter's rounding cannot change an output, so its layers are kept in bfloat16.

    Its LM head is kept in int8. Layers in int8 would cost about 2% of the accept length.
    """
    # SGLang refuses every weight update with this reason, before it writes anything.
    vars(model)["_derived_weight_cache_error"] = (
        "On a CPU the weights are packed at start, and cannot be updated. Nothing was changed. "
        "Restart the server on the new weights."
    )
    for name, layer in model.named_modules():
        if isinstance(layer, LogitsProcessor):
            layer.head_dtype = torch.int8 if is_drafter else torch.float32
        is_fc = is_drafter and name == "model.fc" and type(layer) is nn.Linear
        is_plain = type(getattr(layer, "quant_method", None)) is UnquantizedLinearMethod
        if (is_fc or (isinstance(layer, LinearBase) and is_plain)) and packable(layer.weight):
            packed = PackedWeight(layer.weight, torch.bfloat16 if is_drafter else torch.float32)
            # SGLang still reads the weight's shape and dtype.
            layer.weight = nn.Parameter(layer.weight.to("meta"), requires_grad=False)
            if is_fc:
                layer.forward = partial(packed, bias=layer.bias)
            else:
                layer.quant_method = PackedLinearMethod(packed)
    # glibc keeps the freed plain weights in its heap unless it is asked to return them.
    ctypes.CDLL(None).malloc_trim(0)


def head_logits(processor: LogitsProcessor, hidden: Tensor, head: nn.Module) -> Tensor:
    """The LM head's GEMM.

    The plain weight stays, because the embedding or a drafter may share it. It is packed on first
    use, as a drafter gets its head after loading. That head may be the target's own, which must
    stay exact, so each dtype has its own packed copy.
    """
    weight: Tensor = head.weight  # type: ignore[assignment]
    hidden = hidden.to(weight.dtype)
    if not packable(weight):
        return hidden @ weight.T
    stored = getattr(processor, "head_dtype", torch.float32)
    packed = vars(weight).setdefault("packed", {})
    if stored not in packed:
        packed[stored] = PackedWeight(weight, stored)
    return packed[stored](hidden)
