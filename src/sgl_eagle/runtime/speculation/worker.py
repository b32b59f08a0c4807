"""The EAGLE worker: SGLang's, with our schedule driving its runtime-state switching."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_disagg, get_spec, max_speculative_num_draft_tokens
from sglang.srt.speculative.adaptive_runtime_state import AdaptiveController
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2
from sglang.srt.speculative.spec_utils import draft_tp_context

from sgl_eagle.runtime.speculation import undrafted
from sgl_eagle.runtime.speculation.drafting.worker import DraftWorker
from sgl_eagle.runtime.speculation.kernels import copy_kernel
from sgl_eagle.runtime.speculation.planner import RoundPlanner
from sgl_eagle.runtime.speculation.policy.depths import Round, RoundShape, candidate_depths

logger = logging.getLogger(__name__)


@dataclass
class _DepthSelector:
    """SGLang's `AdaptiveSpecPolicy`, which here only passes on the schedule's choice."""

    candidate_steps: list[int]
    depth: int = 0

    def get_steps_for_batch(self, batch_size: int) -> int:
        return self.depth

    def on_verify_complete(self, num_correct_drafts_per_req: list[int], batch_size: int) -> None:
        """SGLang does not say at which depth the round ran, so `on_verified` is used instead."""

    def set_cuda_graph_bs(self, cuda_graph_bs: list[int] | None) -> None:
        """SGLang's graph runners ignore these sizes, so `trim_drafting_graphs` trims theirs."""

    def cuda_graph_bs_for_step(self, step: int) -> None:
        """See `set_cuda_graph_bs`."""


class EagleWorker(EAGLEWorkerV2):
    """Each depth has its own attention backends and CUDA graphs, swapped before a decode round."""

    draft_worker_class: Any = DraftWorker
    has_drafter = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        spec = get_spec()
        self._deepest, self._auto = self.speculative_num_steps, spec.eagle_speculation == "auto"
        self._threshold = spec.speculative_disable_batch_threshold
        self._widest_round = max_speculative_num_draft_tokens()
        self._selector = _DepthSelector(candidate_depths(self._deepest, self._auto))
        self._planner: RoundPlanner | None = None
        self._copies: Any = None
        self._switches = self._auto or self._threshold is not None
        if self._switches:
            self.adaptive_controller = AdaptiveController(self, self._selector)

    def init_cuda_graphs(self) -> None:
        """The kernels have been checked by now, so it is known whether this server can copy."""
        spec, target = get_spec(), self.target_worker.model_runner
        reason = undrafted.unsupported_reason(target)
        self._decodes_plainly = reason is None
        if reason and self.adaptive_controller is not None:
            logger.info("An undrafted round is a one-token verify, because %s.", reason)
        copies = spec.eagle_copy_drafts == "on" and copy_kernel() is not None
        threshold = self._threshold if copies or self.has_drafter else 0
        wide = (spec.eagle_wide_depths or []) if copies and threshold != 0 else []
        self._selector.candidate_steps += wide
        super().init_cuda_graphs()
        if copies and threshold != 0:
            from sgl_eagle.runtime.speculation.copying.source import CopySource  # SGLang 1.0.1

            requests = min(len(target.req_to_token_pool.req_to_token), threshold or 1 << 30)
            depth = self._widest_round - 1
            self._copies = CopySource(target, requests, depth * self.has_drafter, depth)
        if self._switches:
            self._planner = RoundPlanner(self, self._auto, wide, threshold, self._copies)

    def _activate(self, depth: int) -> None:
        self._selector.depth = depth
        self.activate_step_by_batch(0)

    def _overhead(self) -> AbstractContextManager[None]:
        planner = self._planner
        return planner.overhead(self.speculative_num_steps) if planner else nullcontext()

    def forward_batch_generation(
        self, batch: ScheduleBatch, *args: Any, **kwargs: Any
    ) -> GenerationBatchResult:
        round_, lookup, requests, mode = None, None, batch.reqs, batch.forward_mode
        if mode.is_decode():
            if self._planner is not None:
                round_ = self._planner.next_round(requests)
                self._selector.depth = self._planner.arms[round_.arm].depth
            self.activate_step_by_batch(len(requests))
        elif self._planner is not None:
            self._planner.start_prefill()
        if self._copies is not None:
            with self._overhead():
                lookup = self._look_up_copies(batch, round_)

        forward = super().forward_batch_generation
        # The sequence lengths after this pass, or None if they depend on the drafts accepted.
        lengths = batch.seq_lens_cpu if mode == ForwardMode.EXTEND else None
        if mode.is_decode() and self.speculative_num_steps == 0:
            undrafted.ensure_host_lengths(batch)
            lengths = batch.seq_lens_cpu + 1
            forward = self._decode if self._decodes_plainly else forward
        result = forward(batch, *args, **kwargs)
        known = repeat(None) if lengths is None else lengths.tolist()
        for request, length in zip(requests, known, strict=False):
            request.known_seq_len = length
        result.on_verified, result.pending_lookup = partial(self._on_verified, round_), lookup
        if self._planner is not None:
            self._planner.record_pass(round_)
        return result

    def verify(self, batch: ScheduleBatch, *args: Any, **kwargs: Any) -> GenerationBatchResult:
        # Drafts may pass the context's end, where learned positions and some RoPE caches stop. The
        # request ends before those rows' tokens. Under overlap its length is a round behind.
        context = self.target_worker.model_config.context_len
        longest = max((request.seqlen for request in batch.reqs), default=0)
        if longest + 2 * self._widest_round > context:
            batch.spec_info.positions = batch.spec_info.positions.clamp(max=context - 1)
        return super().verify(batch, *args, **kwargs)

    def _on_verified(self, round_: Round | None, result: Any) -> None:
        """The scheduler calls this once a round's tokens are on the host."""
        if lookup := result.pending_lookup:
            result.lookups = self._copies.record(lookup, result.output_ids)
            result.drafter_steps = lookup.shape.steps
        if self._planner is not None and round_ is not None:
            self._planner.record_result(round_, result)
            result.depth_reason, result.estimated_speedup = round_.reason, self._planner.speedup

    def _look_up_copies(self, batch: ScheduleBatch, round_: Round | None) -> Any:
        """Leave a drafted round's verify input in the batch, where SGLang's worker takes it.

        `auto` looks up in its undrafted rounds too, to see when copying begins.
        """
        depth = self.speculative_num_steps
        watches = round_ is not None and round_.load is not None
        if not batch.forward_mode.is_decode() or batch.is_extend_in_batch or not (depth or watches):
            return self._copies.table.note_pass(batch.reqs)
        shape = RoundShape(depth, depth * self.has_drafter)
        if self._planner is not None and round_ is not None:
            shape = self._planner.arms[round_.arm]
        own, chains = None, batch.spec_info.bonus_tokens[:, None]
        if shape.steps:
            own = self._run_drafter(batch, shape)
            chains = own.draft_token.view(len(batch.reqs), -1)
        drafts, lookup = self._copies.look_up(batch, chains, shape)
        if own is not None and not shape.is_wide:
            chains[:, 1:] = drafts
            batch.spec_info = own
        elif depth:
            from sgl_eagle.runtime.speculation.copying.chain import chain_verify_input

            batch.spec_info = chain_verify_input(self.target_worker, batch, drafts)
        return lookup

    def _run_drafter(self, batch: ScheduleBatch, shape: RoundShape) -> Any:
        """A wide depth has no draft graphs, so its drafter runs as at the depth of its steps."""
        from sglang.srt.configs.model_execution import draft_model_scope  # Not in SGLang 0.5.23.
        from sglang.srt.speculative.spec_utils import spec_stage_span

        self._wait_for_fused_hicache_load(batch)
        if shape.is_wide:
            self._activate(shape.steps)
        layout = self.draft_worker.parallel_layout
        with draft_tp_context(layout), draft_model_scope(), spec_stage_span("draft"):
            verify_input = self.draft_worker.draft(batch)
        if shape.is_wide:
            self._activate(shape.depth)
        return verify_input

    def _decode(
        self, batch: ScheduleBatch, on_publish: Any = None, **_: Any
    ) -> GenerationBatchResult:
        from sglang.srt.configs.model_execution import draft_model_scope  # Not in SGLang 0.5.23.

        drafter, target = self.draft_worker, self.target_worker.model_runner
        self._wait_for_fused_hicache_load(batch)
        target.shared_read_done_event = None
        result = undrafted.decode(self.target_worker, batch)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        # The scheduler waits on the drafter's event, but a K/V-only pass reads none of the
        # scheduler's tables, so the target's event will do. Under PD disaggregation it must wait
        # for the whole round, as a KV transfer could land on a freed slot.
        if drafter.kv_only and get_disagg().disaggregation_mode == "null":
            drafter.draft_runner.shared_read_done_event = target.shared_read_done_event
        with self._overhead(), draft_tp_context(drafter.parallel_layout), draft_model_scope():
            drafter._draft_extend_for_decode(batch, result)
        return result
