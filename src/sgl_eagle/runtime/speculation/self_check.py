"""At start, compare each Triton kernel with its reference on this device, or else go without."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.runtime_context import get_device, get_exec, get_parallel, get_spec

from sgl_eagle.kernels import accept, copy_drafts
from sgl_eagle.kernels.norm_concat import MAX_WIDTH
from sgl_eagle.kernels.support.agreement import find_fault
from sgl_eagle.kernels.support.catalog import DRAFTING_KERNELS, PLAIN_KERNELS
from sgl_eagle.kernels.support.kernel import Kernel, Shape
from sgl_eagle.runtime.adapter import BEFORE_1
from sgl_eagle.runtime.speculation.attention import check_split_kv
from sgl_eagle.runtime.speculation.kernels import (
    copy_kernel,
    fall_back_to_torch,
    stop_copying,
    uses_triton,
)
from sgl_eagle.runtime.speculation.sampling import draws_exactly
from sgl_eagle.runtime.speculation.settings import uses_our_worker

logger = logging.getLogger(__name__)


def check_kernels(target: Any, worker: Any) -> None:
    """Every rank calls this with its target's ModelConfig, and its speculative worker if any."""
    drafts = worker is not None and uses_our_worker(get_spec())
    drafter = worker.draft_worker.draft_runner if drafts and worker.has_drafter else None
    device = torch.device(get_device().device)
    if drafts and uses_triton() and not BEFORE_1:
        for runner in filter(None, (worker.target_worker.model_runner, drafter)):
            check_split_kv(runner, device)
    if draws_exactly():
        shape = _shape(target, drafter.model_config if drafter else target)
        verifying = (*PLAIN_KERNELS, accept.VERIFY) if drafts else PLAIN_KERNELS
        _check_or_use_torch(DRAFTING_KERNELS if drafter else verifying, shape, device)
        if get_spec().eagle_copy_drafts == "on":
            _check_or_stop_copying(shape, device)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # The KV cache is about to be sized from the free memory.


def _faults(kernels: Iterable[Kernel], shape: Shape, device: torch.device) -> list[str]:
    """Those of every rank, as all must make the same choice."""
    ranks = get_parallel().world_group
    found = (find_fault(kernel, shape, device) for kernel in kernels)
    faults = [f"rank {ranks.rank_in_group}: {fault}" for fault in found if fault]
    # A rank that joins a running server skips the all-gather: the others are long past it.
    if ranks.world_size > 1 and not get_exec().moe.is_ep_joiner:
        faults = [fault for theirs in ranks.all_gather_object(faults) for fault in theirs]
    return faults


def _check_or_stop_copying(shape: Shape, device: torch.device) -> None:
    if faults := _faults([replace(copy_drafts.KERNEL, launch=copy_kernel())], shape, device):
        stop_copying()
        logger.warning(
            "COPY DRAFTS ARE OFF: their kernel failed its check. Outputs are right, but slower "
            "where the model repeats its context. `sgl-eagle bench kernels` repeats the check."
            "\n  %s",
            "\n  ".join(faults),
        )


def _check_or_use_torch(kernels: tuple[Kernel, ...], shape: Shape, device: torch.device) -> None:
    """The kernels whose references can serve."""
    ranks = get_parallel().world_group
    if not uses_triton():
        if ranks.rank_in_group == 0:
            logger.info("Using the torch kernels.")
        return

    if faults := _faults(kernels, shape, device):
        fall_back_to_torch()
        logger.warning(
            "TRITON KERNELS ARE OFF: they failed their check, so all ranks use the torch kernels. "
            "Outputs are right, but slower. `sgl-eagle bench kernels` repeats the check, and "
            "--kernels torch skips it.\n  %s",
            "\n  ".join(faults),
        )
    elif ranks.rank_in_group == 0:
        names = ", ".join(kernel.name for kernel in kernels)
        logger.info("Using the Triton kernels, which match their references here: %s.", names)


def _shape(target: Any, drafter: Any) -> Shape:
    return Shape(
        "served",
        vocabulary=target.vocab_size,
        draft_vocabulary=getattr(drafter.hf_config, "draft_vocab_size", None) or target.vocab_size,
        hidden=min(drafter.hidden_size, MAX_WIDTH),  # A wider drafter skips norm_concat.
        kv_heads=drafter.get_num_kv_heads(get_parallel().attn_tp_size),
        head_dim=drafter.head_dim,
        dtype=drafter.dtype,
    )
