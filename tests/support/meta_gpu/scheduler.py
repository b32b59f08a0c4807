"""SGLang's own start of rank 0, up to its last graph, with no other rank and no forward pass."""

import gc
import io
import itertools
import logging
from types import SimpleNamespace
from unittest.mock import MagicMock

import sglang.srt.models.registry  # noqa: F401  Once, before the fork: it imports every model.
import torch
import torch.distributed as dist
from sglang.srt.arg_groups import memory_hook
from sglang.srt.distributed.device_communicators import pynccl, shm_broadcast
from sglang.srt.managers import scheduler
from sglang.srt.model_executor.runner.base_runner import BaseRunner
from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import PrefillCudaGraphRunner
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_spec
from sglang.srt.server_args import prepare_server_args
from torch.testing._internal.distributed.fake_pg import FakeStore

from sgl_eagle.common.draft_shape import COPY_ALGORITHM
from sgl_eagle.runtime.speculation import graph_buffers, self_check
from support.meta_gpu import device
from support.meta_gpu.device import Gpu

FLAGS = (
    *(
        "--load-format=dummy",
        "--skip-tokenizer-init",
    ),
    *("--disable-custom-all-reduce", "--disable-flashinfer-autotune"),
)


def _nothing(*_, **__):
    pass


def _build_model(self, *, model_config, device_config):
    """The weights as they are allocated. Repacking them for the kernels keeps their size."""
    with loader.set_default_torch_dtype(model_config.dtype), torch.device("meta"):
        quantization = self.model_quant_config(model_config)
        model = loader._initialize_model(model_config, self.load_config, quantization)
    for name, tensor in model.named_parameters():
        if "g_idx" in name:  # Marlin drops these once loaded, as the weights are in order.
            tensor.data = tensor.new_empty(0)
    return model.eval()


_init_group, _new_group = dist.init_process_group, dist.new_group
dist.init_process_group = lambda *_, world_size, **__: _init_group(
    "fake", store=FakeStore(), rank=0, world_size=world_size
)
dist.new_group = lambda ranks=None, *_, **__: _new_group(ranks, backend="fake")
dist.monitored_barrier = _nothing
pynccl.PyNcclCommunicator = shm_broadcast.MessageQueue = MagicMock()
memory_hook.get_device_memory_capacity = lambda *_: Gpu.memory / 2**20
loader.DummyModelLoader.load_model = _build_model
BaseRunner.warmup = PrefillCudaGraphRunner.capture = _nothing
FullCudaGraphBackend.capture_one = self_check.check_kernels = _nothing


class _Buffers(dict):
    """Counts the shared buffers that a later depth outgrew, as earlier graphs keep the old one."""

    regrown = 0

    def __setitem__(self, key, buffer):
        if key in self:
            _Buffers.regrown += self[key].nbytes
        super().__setitem__(key, buffer)


graph_buffers._buffers = _Buffers()


class _Started(Exception):
    pass


class _Scheduler(scheduler.Scheduler):
    init_soft_watchdog = init_metrics_collector = init_ipc_channels = init_idle_sleeper = _nothing

    def init_all_cuda_graphs(self):
        super().init_all_cuda_graphs()
        raise _Started(self)


def _bytes(tensors):
    storages = {id(each.untyped_storage()): each.untyped_storage() for each in tensors}
    return sum(storage.nbytes() for storage in storages.values())


def _cache_bytes(runner):
    sizes = runner.token_to_kv_pool.get_kv_size_bytes()
    return int(sum(sizes) if isinstance(sizes, tuple) else sizes)


def _masks(backend):
    """How many separate verify masks there are. Two-batch overlap has three backends."""
    parts = [getattr(backend, "primary", backend), *getattr(backend, "children", ())]
    return len(
        {id(part.verify_mask.buffer.untyped_storage()) for part in parts if part.verify_mask}
    )


def _wide_graphs(worker):
    """Each wide depth, the largest batch of its verify graphs, and whether it has draft steps."""
    depths = get_spec().eagle_wide_depths or ()
    states = {depth: worker.adaptive_controller._states[depth] for depth in depths}
    return [
        [depth, state.target_graph_runner.max_bs, state.draft_attn_backend is not None]
        for depth, state in states.items()
    ]


def weigh(flags):
    log = io.StringIO()
    arguments = prepare_server_args([*flags, *FLAGS])
    logging.basicConfig(level=logging.INFO, stream=log, format="%(message)s", force=True)
    arguments.resolve_once()
    ranks = scheduler.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    scheduler.publish(arguments, role="scheduler", ranks=ranks)
    with device.running():
        try:
            _Scheduler(arguments, SimpleNamespace(nccl_port=1))
        except _Started as started:
            (server,) = started.args
    gc.collect()

    target = server.tp_worker.model_runner
    worker = server.draft_worker
    drafter = (
        worker.draft_worker.draft_runner
        if worker and get_spec().speculative_algorithm != COPY_ALGORITHM
        else None
    )
    models = [runner.model for runner in (target, drafter) if runner]
    weights = [[*model.parameters(), *model.buffers()] for model in models]
    both = _bytes(itertools.chain(*weights))
    found = {
        "weights": _bytes(weights[0]),
        "drafter": both - _bytes(weights[0]) + _cache_bytes(drafter) if drafter else 0,
        "kv_cache": _cache_bytes(target),
        "request_table": target.req_to_token_pool.req_to_token.nbytes,
    }
    found["buffers"] = Gpu.allocated - sum(found.values())
    found["free"] = torch.cuda.mem_get_info()[0]
    with device.running():
        warm_up, _ = target.eager_runner._autotune_buffers()
    return found | {
        "warm_up_tokens": len(warm_up.input_ids),
        "all_reduce_rows": target.eager_runner._widest_decode_rows(),
        "masks": _masks(target.attn_backend),
        "kv_tokens": target.max_total_num_tokens,
        "request_limit": target.max_running_requests,
        "threshold": get_spec().speculative_disable_batch_threshold,
        "wide_graphs": _wide_graphs(worker),
        "regrown": _Buffers.regrown,
        "log": log.getvalue(),
    }
