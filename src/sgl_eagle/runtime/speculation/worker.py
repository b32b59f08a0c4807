"""The EAGLE worker: SGLang's, with our schedule driving its runtime-state switching."""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_disagg, get_parallel, get_spec
from sglang.srt.speculative.adaptive_runtime_state import AdaptiveController
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2
from sglang.srt.speculative.spec_utils import draft_tp_context

from sgl_eagle.runtime.speculation import undrafted
from sgl_eagle.runtime.speculation.clock import RoundClock
from sgl_eagle.runtime.speculation.drafting.worker import DraftWorker
from sgl_eagle.runtime.speculation.policy.auto import AutoPolicy
from sgl_eagle.runtime.speculation.policy.bursts import Bursts
from sgl_eagle.runtime.speculation.policy.depths import Load, Round, Schedule, candidate_depths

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


def _tokens_left(request: Req) -> int:
    return request.sampling_params.max_new_tokens - len(request.output_ids)


class EagleWorker(EAGLEWorkerV2):
    """Each depth has its own attention backends and CUDA graphs, swapped before a decode round."""

    draft_worker_class = DraftWorker

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        spec = get_spec()
        self._max_depth = self.speculative_num_steps
        self._auto = spec.eagle_speculation == "auto"
        self._threshold = spec.speculative_disable_batch_threshold
        self._selector = _DepthSelector(candidate_depths(self._max_depth, self._auto))
        self._schedule: Schedule | None = None
        if self._auto or self._threshold is not None:
            self._schedule = Schedule(self._decide, self._threshold)
            self.adaptive_controller = AdaptiveController(self, self._selector)
        # Clocks differ, and ranks at different depths would deadlock, so the first rank decides.
        self._tp_group = get_parallel().tp_group
        decides = self._auto and self._tp_group.rank_in_group == 0
        self._policy = AutoPolicy(self._max_depth) if decides else None
        self._clock = RoundClock(self.device)
        self._bursts = Bursts(self._max_depth)

    def init_cuda_graphs(self) -> None:
        reason = undrafted.unsupported_reason(self.target_worker.model_runner)
        self._decodes_plainly = reason is None
        if reason and self.adaptive_controller is not None:
            logger.info("An undrafted round is a one-token verify, because %s.", reason)
        super().init_cuda_graphs()

    def _decide(self, load: Load) -> tuple[int, int]:
        if not self._auto:
            return self._max_depth, 1
        choice = self._policy.decide(load, self._bursts.tail_penalty()) if self._policy else (0, 0)
        if self._tp_group.world_size == 1:
            return choice
        # The broadcast is on the CPU group, so it does not synchronise with the device.
        shared = torch.tensor(choice, device="cpu")
        torch.distributed.broadcast(shared, self._tp_group.ranks[0], self._tp_group.cpu_group)
        depth, rounds = shared.tolist()
        return depth, rounds

    def forward_batch_generation(
        self, batch: ScheduleBatch, *args: Any, **kwargs: Any
    ) -> GenerationBatchResult:
        round_, requests, mode = None, batch.reqs, batch.forward_mode
        if mode.is_decode():
            if self._policy is not None:
                self._bursts.record({request.rid: _tokens_left(request) for request in requests})
            if self._schedule is not None:
                round_ = self._schedule.next_round([request.seqlen for request in requests])
                self._selector.depth = round_.depth
            self.activate_step_by_batch(len(requests))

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
        if self._policy is not None:
            self._measure(self._policy, round_, result)
        return result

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
        with draft_tp_context(drafter.parallel_layout), draft_model_scope():
            drafter._draft_extend_for_decode(batch, result)
        return result

    def _measure(
        self, policy: AutoPolicy, round_: Round | None, result: GenerationBatchResult
    ) -> None:
        if round_ is not None and round_.load is not None and round_.depth:
            result.on_verified = partial(policy.record_acceptance, round_.load, round_.depth)
        self._clock.mark(round_)
        for ended, seconds in self._clock.finished():
            if ended.load is not None:
                policy.record_time(ended.load, ended.depth, seconds)
