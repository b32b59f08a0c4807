"""Torch in place of the `sglang-kernel` calls that a Llama or DeepSeek-V3 server makes on CUDA.

None reads a tensor on the host, so all can be captured in a CUDA graph. SGLang imports many more
names than it calls. Those resolve, and fail when called.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from sgl_kernel import dual_gemm

# SGLang's own module needs CUTLASS. A Llama asks for it as it is built, which is after this import.
sys.modules["sglang.kernels.ops.gemm.cutedsl_dual_gemm"] = dual_gemm


def absent(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def fail(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"sgl_kernel's {name} has no stand-in. Add one in gpu/standins.")

    return fail


__getattr__ = absent


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    x.copy_(rmsnorm(residual.add_(x), weight, eps))


def silu_and_mul(x: Tensor, out: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return out.copy_(torch.nn.functional.silu(gate) * up)


def moe_sum_reduce(x: Tensor, out: Tensor, routed_scaling_factor: float) -> None:
    """`x` is [tokens, experts a token, hidden]."""
    out.copy_(x.sum(1, dtype=torch.float32) * routed_scaling_factor)


def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor) -> None:
    """`k_rope` has one head, which all share."""
    k[..., : k_nope.shape[-1]] = k_nope
    k[..., k_nope.shape[-1] :] = k_rope


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """A strong reference only keeps a graph's memory from being used again."""
    return tensor
