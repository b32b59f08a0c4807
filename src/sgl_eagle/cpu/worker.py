"""The worker's shortcuts on a CPU, where nothing hides the cost of preparing a forward pass.

An MLA drafter, and any drafter under `--kernels triton`, takes the GPU's route instead.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.speculative import eagle_utils
from sglang.srt.speculative.eagle_info import EagleDraftExtendInput, EagleDraftInput
from torch import Tensor

from sgl_eagle.adapter import BEFORE_1
from sgl_eagle.cpu.backlog import Backlog, Rows
from sgl_eagle.speculation.draft_worker import DraftWorker
from sgl_eagle.speculation.kernels import uses_triton
from sgl_eagle.speculation.worker import EagleWorker

# A split prefill is one more forward pass, which costs as much as this many tokens save.
_SPLIT_TOKENS = 24


def _is_plain_text(batch: ScheduleBatch) -> bool:
    return (
        batch.forward_mode == ForwardMode.EXTEND
        and batch.input_embeds is None
        and batch.replace_embeds is None
        and not any(batch.multimodal_inputs or ())
    )


def _gains_by_splitting(batch: ScheduleBatch) -> bool:
    long_enough = min(batch.extend_lens) > 1 and batch.extend_num_tokens > _SPLIT_TOKENS
    return long_enough and not BEFORE_1  # 0.5.23 has no pass for the last positions alone.


class CpuDraftWorker(DraftWorker):
    skip_first_draft: Callable[[], bool]

    @cached_property
    def _backlog(self) -> Backlog:
        return Backlog()

    @cached_property
    def _writes_directly(self) -> bool:
        model = self.draft_runner.model
        is_llama = type(model).__name__ == "LlamaForCausalLMEagle3"
        return is_llama and not model.model.is_mrope_enabled and not uses_triton()

    def write_backlog(self) -> None:
        """Must run before anything else reads or writes the drafter's cache."""
        if (rows := self._backlog.take()) is None:
            return
        # A pass that stops before attention needs no requests.
        nobody = rows.slots[:0]
        batch = ForwardBatch(
            forward_mode=ForwardMode.DRAFT_EXTEND_V2,
            batch_size=0,
            input_ids=rows.tokens,
            req_pool_indices=nobody,
            seq_lens=nobody,
            seq_lens_sum=0,
            out_cache_loc=rows.slots,
            spec_info=EagleDraftExtendInput(hidden_states=rows.states, kv_only=True),
        )
        with forward_context(ForwardContext(attn_backend=self.draft_runner.attn_backend)):
            self.draft_runner.model.forward(rows.tokens, rows.positions, batch)

    def draft(self, *args: Any, **kwargs: Any) -> Any:
        self.write_backlog()
        return super().draft(*args, **kwargs)

    def _leave_no_draft(self, draft: EagleDraftInput) -> EagleDraftInput:
        """Of the shapes that SGLang passes on to the next round, which will not read them."""
        requests, config = len(draft.bonus_tokens), self.draft_runner.model_config
        draft.topk_p = torch.zeros(requests, 1)
        draft.topk_index = torch.zeros(requests, 1, dtype=torch.int64)
        draft.hidden_states = torch.zeros(requests, config.hidden_size, dtype=config.dtype)
        return draft

    def _draft_extend_for_decode(
        self, batch: ScheduleBatch, result: GenerationBatchResult, **options: Any
    ) -> None:
        if self.kv_only and self._writes_directly:
            tokens, states = result.next_token_ids, result.logits_output.hidden_states
            self._backlog.add(Rows(batch.out_cache_loc, tokens, batch.spec_info.positions, states))
            if self._backlog.is_full:
                self.write_backlog()
            self._leave_no_draft(result.next_draft_input)
        else:
            self.write_backlog()
            super()._draft_extend_for_decode(batch, result, **options)

    def _draft_extend_for_prefill(
        self,
        batch: ScheduleBatch,
        states: Tensor,
        next_token_ids: Tensor,
        mm_input_embeds: Tensor | None = None,
        **options: Any,
    ) -> EagleDraftInput:
        inputs = {"next_token_ids": next_token_ids, "mm_input_embeds": mm_input_embeds, **options}
        extend = super()._draft_extend_for_prefill
        if self.can_skip_drafts and _is_plain_text(batch):
            splits = _gains_by_splitting(batch)
            if self._writes_directly and self.skip_first_draft():
                self._write_prompt_kv(batch, states, next_token_ids)
                return self._leave_no_draft(
                    EagleDraftInput(
                        bonus_tokens=next_token_ids,
                        num_tokens_per_req=1,
                        num_tokens_for_logprob_per_req=1,
                    )
                )
            if splits and self._writes_directly:
                tails = self._write_prompt_kv(batch, states, next_token_ids)
                _, last, _, rows = eagle_utils.split_prefill_draft_extend(batch, tail_tokens=tails)
                return self._run_draft_extend_for_prefill(
                    last, target_hidden_states=states[rows], write_cols=rows, **inputs
                )
            if splits:
                extend = self._draft_extend_for_prefill_split
        self.write_backlog()
        return extend(batch, target_hidden_states=states, **inputs)

    def _write_prompt_kv(self, batch: ScheduleBatch, states: Tensor, next_tokens: Tensor) -> Tensor:
        """Returns the token that follows each request's last row."""
        tails = eagle_utils._eagle_prefill_tail_tokens(batch, next_tokens)
        tokens = batch.input_ids.roll(-1)
        tokens[torch.tensor(batch.extend_lens).cumsum(0) - 1] = tails
        spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
        positions = torch.cat([torch.arange(start, start + rows) for start, rows in spans])
        self._backlog.add(Rows(batch.out_cache_loc, tokens, positions, states))
        self.write_backlog()
        return tails


class CpuEagleWorker(EagleWorker):
    draft_worker_class = CpuDraftWorker

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._decoding: list[Req] = []
        self.draft_worker.skip_first_draft = self._skip_first_draft

    def _skip_first_draft(self) -> bool:
        joins_others = not all(request.finished() for request in self._decoding)
        return self._schedule is not None and self._schedule.skip_first_draft(joins_others)

    def forward_batch_generation(
        self, batch: ScheduleBatch, *args: Any, **kwargs: Any
    ) -> GenerationBatchResult:
        if batch.forward_mode.is_decode():
            self._decoding = list(batch.reqs)
        return super().forward_batch_generation(batch, *args, **kwargs)
