"""What the tests run in a child process: see conftest.py. Tensors come and go on the CPU."""

import dataclasses
import importlib
import io
import re
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor

from sgl_eagle.bench.kernels import builds, lookup, times
from sgl_eagle.bench.kernels.stock import STOCK
from sgl_eagle.kernels import accept, copy_drafts, sample, verify_attention
from sgl_eagle.kernels.support import attention_stages, offline
from sgl_eagle.kernels.support.agreement import _cases, find_fault
from sgl_eagle.kernels.support.catalog import KERNELS
from sgl_eagle.kernels.support.noise import gumbel, noise_key, splitmix, uniform
from support.copy_cases import report_from_a_far_row

if triton.knobs.runtime.interpret:
    from support.interpreter import patch_language_once_per_launch

    patch_language_once_per_launch()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BY_NAME = {kernel.name: kernel for kernel in KERNELS}


def run_sample(logits: Tensor, *parameters: Tensor) -> Tensor:
    # Unlike `to`, this keeps the padding between rows.
    moved = torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device=DEVICE)
    tokens = sample.sample(moved.copy_(logits), *(p.to(DEVICE) for p in parameters))
    torch.testing.assert_close(moved.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return tokens.cpu()


def run_sample_in_gpu_blocks(*arguments: Tensor) -> Tensor:
    with mock.patch.object(sample, "_INTERPRETER_BLOCKS", sample._BLOCKS):
        return run_sample(*arguments)


def count_passes(*arguments: Tensor) -> tuple[float, list[int]]:
    """How many times over `sample` reads its logits, and its tokens."""
    tokens = []
    passes = offline.count_passes(lambda: tokens.extend(sample.sample(*arguments)), arguments[0])
    return passes, [int(token) for token in tokens]


def replay_in_a_graph(shape) -> list[list[Tensor]]:
    """A verify captured on some logits and replayed on others, and what it should give."""
    draw, tree = accept.VERIFY.example(shape, 3, torch.device(DEVICE))
    accept.VERIFY.launch(draw, tree)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = accept.VERIFY.launch(draw, tree)
    draw[0].copy_(draw[0].flip(1))
    graph.replay()
    return [[x.cpu() for x in each] for each in (found, accept.VERIFY.reference(draw, tree))]


def run_accept(trees: list[tuple]) -> list[list[Tensor]]:
    moved = ([x.to(DEVICE) if isinstance(x, Tensor) else x for x in tree] for tree in trees)
    return [[result.cpu() for result in accept.accept(*tree)] for tree in moved]


def check(name: str, shape) -> str | None:
    return find_fault(BY_NAME[name], shape, torch.device(DEVICE))


def time_with_a_fake_timer(name: str, shape) -> times.Timing:
    """The benchmark's calls, each run once and given its number as its time."""
    results = []

    def timer(call):
        results.append(call())
        return times.Latency(len(results), len(results))

    return times.time_kernel(BY_NAME[name], shape, 2, torch.device(DEVICE), timer)


@triton.jit
def _broken_kernel(ptr: tl.tensor) -> None:
    tl.store(ptr + tl.arange(0, 3), 0)


@triton.jit
def _spilling_kernel(ptr: tl.tensor) -> None:
    values = tl.load(ptr + tl.arange(0, 512)[:, None] * 32 + tl.arange(0, 32)[None, :])
    tl.store(ptr + tl.arange(0, 512)[:, None] * 32 + tl.arange(0, 32), values - tl.max(values))


def faults_of_a_bad_kernel(which: str, shape) -> list[str]:
    function = {"broken": _broken_kernel, "spilling": _spilling_kernel}[which]
    bad = dataclasses.replace(
        sample.KERNEL,
        launch=lambda logits, *_: function[(1,)](logits, num_warps=1),
        hard_cases=lambda *_: (),
    )
    with mock.patch.object(builds, "SHARED_LIMITS", [120]):
        return builds.build([bad], [shape], [1]).faults


def build_all(shapes, names=tuple(BY_NAME)) -> builds.CompileReport:
    return builds.build([BY_NAME[name] for name in names], shapes, [1, 3, 256])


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


def run_attention(arguments: tuple, tiling=None) -> Tensor:
    """The workspace starts as NaN, so that a read of a partial that was never written shows."""
    empty = Tensor.new_empty

    def poisoned(tensor, size, **options):
        return empty(tensor, size, **options).fill_(torch.nan) if size else empty(tensor, size)

    with warnings.catch_warnings(), mock.patch.object(Tensor, "new_empty", poisoned):
        warnings.simplefilter("error", RuntimeWarning)  # The interpreter's sign of a NaN.
        return verify_attention.verify_attention(*_copy(arguments, DEVICE), tiling=tiling).cpu()


def count_attention(mla, rows: int, contexts: list[int], multiprocessors: int) -> dict:
    """With a GPU's tiles: the passes over the cache, and the tokens that each program reads."""
    from triton.runtime.interpreter import interpreter_builder as builder

    batch = [rows] * len(contexts)
    arguments = verify_attention.batch_of(mla, mla.cache_dtype, batch, contexts, "cpu")
    cache, tiling = arguments[3], verify_attention.gpu_tiling(multiprocessors, sum(batch))
    tiling = tiling._replace(merge=verify_attention._INTERPRETER_TILING.merge)
    load, tokens = builder.create_masked_load, {}

    def by_program(ptrs, mask, *rest):
        offsets = ptrs.data[mask.data] - cache.data_ptr()  # Unsigned, so lower ones wrap around.
        if read := int((offsets < cache.nbytes).sum()):
            tokens[builder.grid_idx] = tokens.get(builder.grid_idx, 0) + read / cache.shape[2]
        return load(ptrs, mask, *rest)

    with mock.patch.object(builder, "create_masked_load", by_program):
        out = verify_attention.verify_attention(*arguments, tiling=tiling).clone()
    error = (out - verify_attention.verify_attention_reference(*arguments)).abs().max()
    passes = sum(tokens.values()) / sum(contexts)
    return {"passes": passes, "tokens": [*map(round, tokens.values())], "error": float(error)}


def attention_load_widths(shape) -> set[str]:
    """The types of the split kernel's loads from global memory, as compiled for sm_120."""
    kernel = verify_attention.KERNEL
    offline.compile_launches(partial(kernel.launch, *kernel.example(shape, 1, "cpu")), 120)
    compiled = attention_stages.attend_split_kernel.device_caches["sm_120"][0].values()
    return {kind for each in compiled for kind in re.findall(r"ld.global.(\S+)", each.asm["ptx"])}


def attention_instructions(shape) -> str:
    """The machine code of the split kernel for sm_120."""
    kernel = verify_attention.KERNEL
    call = partial(kernel.launch, *kernel.example(shape, 1, "cpu"))
    key = offline.compile_launches(call, 120)[0].binary.key
    compiled = attention_stages.attend_split_kernel.device_caches["sm_120"][0].values()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(next(each.asm["cubin"] for each in compiled if each.hash == key))
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file.name], text=True)


def unchecked_attention_binaries(shape) -> set[str]:
    """What a server launches, in graphs and eagerly, that its check at start has not run."""
    kernel, served = verify_attention.KERNEL, []
    for rows, requests, dtype in product((1, 4), (1, 65), (torch.int64, torch.int32)):
        batch = [rows] * requests, [1] * requests
        arguments = verify_attention.batch_of(shape.mla, shape.dtype, *batch, "cpu")
        served.append((*arguments[:4], arguments[4].to(dtype), *arguments[5:]))

    def binaries(cases):
        calls = (partial(kernel.launch, *case) for case in cases)
        return {each.binary for call in calls for each in offline.compile_launches(call, 120)}

    return {each.name for each in binaries(served) - binaries(_cases(kernel, shape, "cpu"))}


def reads_of_a_declined_cache(tree) -> list:
    """What a verify asks of an FP4 cache, which SGLang would widen whole at each read."""
    sys.path.insert(0, str(tree))
    from sglang.srt.layers.radix_attention import RadixAttention

    from sgl_eagle.runtime.speculation import attention

    layer = RadixAttention(4, 64, 1.0, num_kv_heads=1, layer_id=0, v_head_dim=56)
    runner = SimpleNamespace(
        model=layer,
        model_config=SimpleNamespace(kv_lora_rank=56),
        dtype=torch.bfloat16,
        kv_cache_dtype=torch.float4_e2m1fn_x2,
        draft_attention_backend="triton",
        use_mla_backend=True,
        is_draft_worker=False,
    )
    backend, other = mock.MagicMock(is_draft_runner=False), mock.MagicMock()
    with (
        mock.patch.object(attention, "_unsupported_server", return_value="an FP4 cache"),
        mock.patch.object(attention, "_log_decline"),
    ):
        attention.check_split_kv(runner, torch.device("cpu"))
        assert not attention.try_split_kv(backend, layer, *[other] * 4, True, 1.0, 1.0)
    return [name for name, *_ in backend.kv_layers.mock_calls]


def replay_attention_in_a_graph(mla) -> list[Tensor]:
    """Captured on a graph's padding, then replayed on real lengths, and what it should give."""
    arguments = verify_attention.batch_of(mla, mla.cache_dtype, [4] * 3, [5000, 1, 300], DEVICE)
    kv_indptr, real = arguments[5], arguments[5].clone()
    kv_indptr.copy_(torch.arange(4))
    verify_attention.verify_attention(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = verify_attention.verify_attention(*arguments)
    kv_indptr.copy_(real)
    graph.replay()
    return [out.cpu(), verify_attention.verify_attention_reference(*arguments).cpu()]


def run_sglang_attention(tree, path: str, arguments: tuple) -> Tensor:
    sys.path.insert(0, str(tree))
    return STOCK["verify_attention"][path](*_copy(arguments, DEVICE))().cpu()


def sglang_verify_launches(tree, shape) -> tuple[bool, list[offline.KernelLaunch]]:
    """Whether SGLang's split-KV verify takes one user's, and what its serial kernel launches."""
    sys.path.insert(0, str(tree))
    from sglang.kernels.ops.attention.verify_splitkv import verify_splitkv_fwd

    arguments = verify_attention.KERNEL.example(shape, 1, "cpu")
    q, k, out, cache, *indices, rows, scale = arguments
    v, v_cache = (each[..., : out.shape[2]] for each in (k, cache))
    mask = (None, True, None)
    taken = verify_splitkv_fwd(q, k, v, out, cache, v_cache, *indices, *mask, rows, 1.0, 1.0, scale)
    return taken, offline.compile_launches(STOCK["verify_attention"]["sglang"](*arguments), 120)


def run_copy_drafts(arguments: tuple, tiling) -> list[list]:
    return [each.tolist() for each in copy_drafts.copy_drafts(*_copy(arguments, DEVICE), tiling)]


def count_copy_loads(arguments: tuple) -> int:
    return lookup.count_loads(*arguments).loaded_bytes


def copy_from_a_far_row() -> list[int]:
    return report_from_a_far_row(copy_drafts.copy_drafts, DEVICE)


def replay_copy_in_a_graph(captured: tuple, replayed: tuple) -> list[list]:
    buffers = _copy(captured, DEVICE)
    copy_drafts.copy_drafts(*buffers)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = copy_drafts.copy_drafts(*buffers)
    for buffer, contents in zip(buffers, replayed, strict=True):
        buffer.copy_(contents)
    graph.replay()
    return [each.tolist() for each in outputs]
