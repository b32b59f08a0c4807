"""The drafter's side of the worker: SGLang's, with passes that write only K and V.

Such a pass leaves a request without its first draft, which `lacks_draft` notes. In the draft's
place, the scheduler carries the drafter's input state for the last position. If the request is ever
drafted for, the whole drafter first runs on that one position.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_disagg, get_parallel, get_spec
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.eagle_utils import _eagle_prefill_tail_tokens
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
from sglang.srt.utils import is_pin_memory_available
from torch import Tensor

from sgl_eagle.runtime import adapter
from sgl_eagle.runtime.speculation.drafting.kv_only import unsupported_reason
from sgl_eagle.runtime.speculation.drafting.kv_pass import KVPass
from sgl_eagle.runtime.speculation.drafting.mtp import sparse_reason
from sgl_eagle.runtime.speculation.drafting.picks import DraftPicks

logger = logging.getLogger(__name__)

# While the server drafts, a prefill of more tokens than this is split: K and V now, and the last
# positions later. That costs one more pass. The GPU's threshold is SGLang's, from an H200.
_SPLIT_TOKENS = {"cpu": 16, "cuda": 4096}


class DraftWorker(DraftPicks, EagleDraftWorker):
    can_skip_drafts = False
    speculative_num_steps: int

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        super().alloc_memory_pool(*args, **kwargs)
        if reason := unsupported_reason(self.draft_runner) or sparse_reason(self):
            logger.info("Undrafted rounds run the whole drafter, because %s.", reason)
            return
        self.can_skip_drafts = True
        self._write_kv = KVPass(self)
        # Pipeline stages and a separate decode server need the first draft from the prefill.
        self._splits = get_parallel().pp_size == 1 and get_disagg().disaggregation_mode == "null"
        shape = len(self.req_to_token_pool.req_to_token), self.topk
        self._no_scores = torch.zeros(shape, dtype=torch.float32, device=self.device)
        self._no_tokens = self._no_scores.long()
        # With index sharing, a first draft comes with the keys that the later steps attend to.
        # If one request had None for them, SGLang would drop those of the batch that it joins.
        self._no_indices = None
        if self.seed_dsa_topk_from_draft_extend:
            row = self._no_tokens.new_full((1, self.dsa_seed_topk_width), -1, dtype=torch.int32)
            self._no_indices = row.expand(shape[0], -1)

    @property
    def kv_only(self) -> bool:
        """Whether a round at the current depth writes only K and V."""
        return self.can_skip_drafts and self.speculative_num_steps == 0

    @contextmanager
    def _without_wide_draft_loop(self) -> Iterator[None]:
        """A wide depth needs only the extend pass, and SGLang builds no draft loop for one step."""
        steps = self.speculative_num_steps
        self.speculative_num_steps = 1 if steps in (get_spec().eagle_wide_depths or ()) else steps
        try:
            yield
        finally:
            self.speculative_num_steps = steps

    def init_attention_backend(self) -> None:
        with self._without_wide_draft_loop():
            super().init_attention_backend()

    def _capture_cuda_graphs(self) -> None:
        if not self.kv_only:
            with self._without_wide_draft_loop():
                return super()._capture_cuda_graphs()
        self.cuda_graph_runner = self.cuda_graph_runner_for_draft_extend = None
        if not check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED):
            self._write_kv.capture()

    def _upload(self, indices: Sequence[int] | np.ndarray) -> Tensor:
        pinned = is_pin_memory_available(self.device)
        host = torch.as_tensor(indices, dtype=torch.int64, device="cpu")
        return (host.pin_memory() if pinned else host).to(self.device, non_blocking=True)

    def _without_draft(self, batch: ScheduleBatch, tokens: Tensor, states: Tensor) -> Any:
        for request in batch.reqs:
            request.lacks_draft = True
        draft = EagleDraftInput(
            topk_p=self._no_scores[: len(tokens)],
            topk_index=self._no_tokens[: len(tokens)],
            hidden_states=states,
            bonus_tokens=tokens,
            num_tokens_per_req=1,
            num_tokens_for_logprob_per_req=1,
        )
        if self._no_indices is not None:
            draft.dsa_topk_indices = self._no_indices[: len(tokens)]
        return draft

    def _draft_extend_for_decode(self, batch: ScheduleBatch, result: Any, **options: Any) -> None:
        if batch.return_hidden_states:
            # CUDA graphs share a memory pool, and the drafter's are captured before the target's.
            # So the pass below may write over the target's output.
            result.logits_output.hidden_states = result.logits_output.hidden_states.clone()
        if not self.kv_only:
            return super()._draft_extend_for_decode(batch, result, **options)
        tokens, states = result.next_token_ids, result.logits_output.hidden_states
        states = self._write_kv(tokens, batch.seq_lens, batch.out_cache_loc, states)
        result.next_draft_input = self._without_draft(batch, tokens, states)

    def _splits_prefill(self, batch: ScheduleBatch) -> bool:
        return (
            self.can_skip_drafts
            and self._splits
            and batch.forward_mode == ForwardMode.EXTEND
            and batch.input_embeds is None
            and batch.replace_embeds is None
            and not any(batch.multimodal_inputs or ())
            and (self.kv_only or batch.extend_num_tokens > _SPLIT_TOKENS.get(self.device, 4096))
        )

    def _draft_extend_for_prefill(
        self, batch: ScheduleBatch, states: Tensor, next_tokens: Tensor, *args: Any, **kwargs: Any
    ) -> EagleDraftInput:
        if not self._splits_prefill(batch):
            for request in batch.reqs:
                request.lacks_draft = False
            return super()._draft_extend_for_prefill(batch, states, next_tokens, *args, **kwargs)
        spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
        positions = self._upload(np.concatenate([np.arange(at, at + rows) for at, rows in spans]))
        last_rows = self._upload(np.cumsum(batch.extend_lens) - 1)
        tokens = batch.input_ids.roll(-1)
        tokens[last_rows] = _eagle_prefill_tail_tokens(batch, next_tokens)
        states = self._write_kv(tokens, positions, batch.out_cache_loc, states)
        return self._without_draft(batch, next_tokens, states[last_rows])

    def draft(self, batch: ScheduleBatch, *args: Any, **kwargs: Any) -> Any:
        if rows := [row for row, request in enumerate(batch.reqs) if request.lacks_draft]:
            self.make_first_drafts(batch, rows)
        return super().draft(batch, *args, **kwargs)

    def make_first_drafts(self, batch: ScheduleBatch, rows: list[int]) -> None:
        draft, index, runner = batch.spec_info, self._upload(rows), self.draft_runner
        last = _last_positions(batch, rows, index)
        # The drafter's prefill graphs take the target's hidden states, which are wider than the
        # input states that an EAGLE-3 drafter's pass starts from here, so the pass runs eagerly.
        graphs, runner.prefill_cuda_graph_runner = runner.prefill_cuda_graph_runner, None
        try:
            first = adapter.extend_drafter(super(), last, draft.hidden_states[index])
        finally:
            runner.prefill_cuda_graph_runner = graphs
        names = ["topk_p", "topk_index", "hidden_states"]
        # A request from a prefill server may have come without indices, and dropped the batch's.
        if self._no_indices is not None and draft.dsa_topk_indices is not None:
            names.append("dsa_topk_indices")
        for name in names:
            setattr(draft, name, getattr(draft, name).index_copy(0, index, getattr(first, name)))
        for request in last.reqs:
            request.lacks_draft = False


def _last_positions(batch: ScheduleBatch, rows: list[int], index: Tensor) -> ScheduleBatch:
    """A prefill of one token for each of these rows of a decode batch: the last that it cached."""
    last, size = copy.copy(batch), len(rows)
    last.forward_mode = ForwardMode.EXTEND
    last.reqs = [batch.reqs[row] for row in rows]
    last.req_pool_indices = batch.req_pool_indices[index]
    last.req_pool_indices_cpu = batch.req_pool_indices_cpu[rows]
    lengths = [request.known_seq_len for request in last.reqs]
    last.seq_lens = last.orig_seq_lens = batch.seq_lens[index]
    last.seq_lens_cpu, last.seq_lens_sum = torch.tensor(lengths, device="cpu"), sum(lengths)
    last.prefix_lens = [length - 1 for length in lengths]
    last.extend_lens, last.extend_num_tokens = [1] * size, size
    last.input_ids = batch.spec_info.bonus_tokens[index].long()
    table = batch.req_to_token_pool.req_to_token
    last.out_cache_loc = table[last.req_pool_indices, last.seq_lens - 1].long()
    last.return_logprob, last.multimodal_inputs = False, [None] * size
    last.extend_input_logprob_token_ids = last.decoding_reqs = None
    last.chunked_req_next_prompt_token = None
    # Where ranks pad a batch for MLP sync, these fields hold its token count.
    for name in ("global_num_tokens", "draft_global_num_tokens"):
        if getattr(batch, name, None) is not None:
            setattr(last, name, [size])
            setattr(last, f"{name}_for_logprob", [size])
    return last
