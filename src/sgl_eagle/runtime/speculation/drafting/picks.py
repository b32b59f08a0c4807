"""How the drafter picks its tokens: with the target's Gumbel noise, and in one kernel.

A round's first draft is picked after the prefill or the previous round, and the rest in the draft
loop. Seeds come from SGLang's per-slot table, which a CUDA graph reads in place.
"""

import logging
import math
import os
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
from torch import Tensor

from sgl_eagle.common.errors import UsageError
from sgl_eagle.kernels.draft_pick import MAX_TOPK, STRENGTH, draft_pick, draft_pick_reference
from sgl_eagle.runtime.adapter import BEFORE_1
from sgl_eagle.runtime.speculation import kernels
from sgl_eagle.runtime.speculation.kernels import uses_triton
from sgl_eagle.runtime.speculation.sampling import draws_exactly

logger = logging.getLogger(__name__)

NOISE_VARIABLE = "SGL_EAGLE_DRAFT_NOISE"
# A graph's batch can be padded beyond the number of request slots.
_SPARE_SLOTS = 256


def _read_noise_strength() -> float:
    text = os.environ.get(NOISE_VARIABLE) or STRENGTH
    try:
        strength = float(text)
    except ValueError:
        strength = math.nan
    if not 0 <= strength <= 1:
        raise UsageError(f"{NOISE_VARIABLE} is {text!r}, and must be a number from 0 to 1")
    return strength


class DraftPicks(EagleDraftWorker):
    """The methods that the `pick_drafts` patch calls."""

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        super().alloc_memory_pool(*args, **kwargs)
        if BEFORE_1:  # 0.5.23 has no table of seeds, so `pick_drafts` is not applied to it.
            return
        self._noise_strength = _read_noise_strength()
        self._sampling_table = self.draft_runner.sampling_params_pool.table.values
        self._arrival_counters = self._sampling_table.new_zeros(
            (self._sampling_table.shape[1] + _SPARE_SLOTS) * self.topk
        )
        self._can_pick = self.topk <= MAX_TOPK and draws_exactly()
        if self.topk > MAX_TOPK:
            logger.info("SGLang picks the drafts, because top-k is above %d.", MAX_TOPK)

    def picks_drafts(self, greedy: bool) -> bool:
        """Whether we pick, not SGLang. With no noise to add, that pays only if a kernel does it."""
        has_kernel = uses_triton() or self._picks_natively()
        return self._can_pick and (has_kernel or (not greedy and self._noise_strength > 0))

    def _picks_natively(self) -> bool:
        return kernels.native_pick is not None and self.topk == 1 and not uses_triton()

    def has_greedy_graphs(self) -> bool:
        """Whether a greedy batch runs other code, and so needs draft graphs of its own."""
        return self.picks_drafts(greedy=True) != self.picks_drafts(greedy=False)

    def pick_first(
        self, logits: Tensor, batch: ScheduleBatch, lengths: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Scores and draft ids, or None to leave them to SGLang.

        `lengths` leave out the target's newest token, so they are that token's index.
        """
        if batch.forward_mode.is_idle():
            return None
        if not self.picks_drafts(batch.sampling_info.facts.all_greedy):
            return None
        return self._pick(logits, lengths, batch.req_pool_indices, first=True)

    def start_chain(self, chain: Tensor | None, first_drafts: Tensor) -> Tensor:
        """The [batch, depth] buffer that `pick_next` fills. `chain` is SGLang's, if it made one."""
        return first_drafts.repeat(1, self.speculative_num_steps) if chain is None else chain

    def pick_next(
        self, logits: Tensor, forward_batch: Any, chain: Tensor | None, step: int
    ) -> tuple[Tensor, Tensor]:
        """Scores and target ids. Advances the positions, and fills column `step` of `chain`."""
        if self.draft_runner.model_config.model_is_mrope:
            forward_batch.mrope_positions.add_(1)
        slots = forward_batch.req_pool_indices[: len(logits) // self.topk]
        column = None if chain is None else chain[:, step]
        return self._pick(logits, forward_batch.positions, slots, chain=column)

    def _pick(
        self, logits: Tensor, positions: Tensor, slots: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        if self._picks_natively() and (native := kernels.native_pick):
            tensors = (logits, positions, self.hot_token_id, self._sampling_table, slots)
            return native(*tensors, self._noise_strength, **options)
        pick = draft_pick if uses_triton() else draft_pick_reference
        requests = (self._sampling_table, slots, self._arrival_counters)
        return pick(
            logits,
            positions,
            self.hot_token_id,
            *requests,
            self.topk,
            self._noise_strength,
            **options,
        )[:2]
