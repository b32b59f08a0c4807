"""What the tests run in a child process: see conftest.py. Tensors come and go on the CPU."""

import importlib
import io
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sgl_eagle.kernels import sample
from sgl_eagle.kernels.noise import gumbel, noise_key, splitmix, uniform

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_sample(logits: Tensor, *parameters: Tensor) -> Tensor:
    # Unlike `to`, this keeps the padding between rows.
    moved = torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device=DEVICE)
    tokens = sample.sample(moved.copy_(logits), *(p.to(DEVICE) for p in parameters))
    torch.testing.assert_close(moved.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return tokens.cpu()


def count_draws(*arguments: Tensor) -> int:
    """How many passes of `sample` compute noise. It takes the interpreter to see that."""
    with mock.patch.object(sample, "_draw", wraps=sample._draw) as draw:
        run_sample(*arguments)
    return draw.call_count


@triton.jit
def _noise_kernel(
    bits_ptr: tl.tensor,
    u_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    position_ptr: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    ids = tl.arange(0, COUNT)
    key = noise_key(tl.load(seed_ptr), tl.load(position_ptr))
    tl.store(bits_ptr + ids, splitmix(key, ids))
    tl.store(u_ptr + ids, uniform(key, ids))


def run_noise(seed: Tensor, position: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The bits and `u` of the first `count` tokens."""
    bits = torch.empty(count, dtype=torch.int64, device=DEVICE)
    u = torch.empty(count, device=DEVICE)
    _noise_kernel[(1,)](bits, u, seed.to(DEVICE), position.to(DEVICE), count)
    return bits.cpu(), u.cpu()


@triton.jit
def _gumbel_kernel(ptr: tl.tensor, COUNT: tl.constexpr) -> None:
    ptrs = ptr + tl.arange(0, COUNT)
    tl.store(ptrs, gumbel(tl.load(ptrs)))


def run_gumbel(u: Tensor) -> Tensor:
    values = u.to(DEVICE, copy=True)
    _gumbel_kernel[(1,)](values, len(values))
    return values.cpu()


def compile_sample(capability: int, dtype: str, vocab: int) -> tuple[bytes, int]:
    """The cubin of `sample_kernel` as launched, and its shared memory in bytes."""
    types = ["*i64", f"*{dtype}", "*fp32", "*i32", "*fp32", "*fp32", "*i64", "*i64", "i32", "i32"]
    signature = dict(zip(sample.sample_kernel.arg_names, types + ["constexpr"] * 2, strict=True))
    # The JIT would find the pointers aligned, and the row stride too if the vocabulary is.
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(8 if vocab % 16 else 9)}
    constants = {"VOCAB": vocab, "BLOCK": min(sample.BLOCK, triton.next_power_of_2(vocab))}
    kernel = triton.compile(
        ASTSource(sample.sample_kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": sample.NUM_WARPS},
    )
    return kernel.asm["cubin"], kernel.metadata.shared


def _copy(value, device: str):
    """Unlike `to`, this keeps every tensor's strides, and which of them share memory."""
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location=device)


def run_with_reference(name: str, arguments: tuple) -> list[tuple]:
    """For the kernel and then its reference: the result, and the arguments as it left them."""
    kernel = importlib.import_module(f"sgl_eagle.kernels.{name}").KERNEL
    runs = [(run, _copy(arguments, DEVICE)) for run in (kernel.launch, kernel.reference)]
    return [_copy((run(*own), own), "cpu") for run, own in runs]
