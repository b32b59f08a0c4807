"""The drafter's side of the worker: SGLang's, with passes that write only K and V."""

import logging
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
from torch import Tensor

from sgl_eagle.speculation.kv_only import obstacle
from sgl_eagle.speculation.picks import DraftPicks

logger = logging.getLogger(__name__)

# A split prefill is one more forward pass, which on a CPU costs as much as this many tokens save.
_CPU_SPLIT_TOKENS = 24


class DraftWorker(DraftPicks, EagleDraftWorker):
    can_skip_drafts = False

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        super().alloc_memory_pool(*args, **kwargs)
        if reason := obstacle(self.draft_runner):
            logger.info("Undrafted rounds run the whole drafter, because %s.", reason)
        else:
            # On a GPU, SGLang then splits those prefills that are long enough to gain by it.
            self.can_skip_drafts = self.can_split_prefill_draft_extend = True

    def _draft_extend_for_prefill(
        self,
        batch: ScheduleBatch,
        target_hidden_states: Tensor,
        next_token_ids: Tensor,
        mm_input_embeds: Tensor | None = None,
        iteration_ids: Any = None,
    ) -> EagleDraftInput:
        extend = super()._draft_extend_for_prefill
        if (
            self.device == "cpu"
            and self.can_skip_drafts
            and batch.forward_mode == ForwardMode.EXTEND
            and batch.input_embeds is None
            and batch.replace_embeds is None
            and not any(batch.multimodal_inputs or ())
            and min(batch.extend_lens) > 1
            and batch.extend_num_tokens > _CPU_SPLIT_TOKENS
        ):
            extend = self._draft_extend_for_prefill_split
        return extend(
            batch,
            target_hidden_states=target_hidden_states,
            next_token_ids=next_token_ids,
            mm_input_embeds=mm_input_embeds,
            iteration_ids=iteration_ids,
        )
