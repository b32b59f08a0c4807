"""The EAGLE worker: SGLang's, with our schedule driving its runtime-state switching."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.speculative.adaptive_runtime_state import AdaptiveController, SpecRuntimeState
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

from sgl_eagle.speculation.bursts import Bursts
from sgl_eagle.speculation.clock import RoundClock
from sgl_eagle.speculation.depths import Load, Round, Schedule, candidate_depths
from sgl_eagle.speculation.draft_worker import DraftWorker
from sgl_eagle.speculation.policy import AutoPolicy


@dataclass
class _Selector:
    """SGLang's `AdaptiveSpecPolicy`, which here only passes on the schedule's choice."""

    candidate_steps: list[int]
    depth: int = 0

    def get_steps_for_batch(self, batch_size: int) -> int:
        return self.depth

    def on_verify_complete(self, num_correct_drafts_per_req: list[int], batch_size: int) -> None:
        """This feedback names no depth, so the worker takes it from each round's result."""

    def set_cuda_graph_bs(self, cuda_graph_bs: list[int] | None) -> None:
        """SGLang's graph runners ignore the sizes given here, so a patch trims theirs."""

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
        self._deepest = self.speculative_num_steps
        self._auto = spec.eagle_speculation == "auto"
        self._threshold = spec.speculative_disable_batch_threshold
        self._selector = _Selector(candidate_depths(self._deepest, self._auto))
        self._schedule: Schedule | None = None
        self._switches = self._auto or self._threshold is not None
        if self._switches:
            self.adaptive_controller = AdaptiveController(self, self._selector)
        # Clocks differ, and ranks at different depths would deadlock, so the first rank decides.
        self._ranks = get_parallel().tp_group
        decides = self._auto and self._ranks.rank_in_group == 0
        self._policy = AutoPolicy(self._deepest) if decides else None
        self._clock = RoundClock(self.device)
        self._bursts = Bursts(self._deepest)

    def init_cuda_graphs(self) -> None:
        if self._switches:
            kv_only = self.draft_worker.can_skip_drafts
            self._schedule = Schedule(self._decide, self._threshold, kv_only)
        super().init_cuda_graphs()

    def build_adaptive_runtime_state(
        self, speculative_num_steps: int, *args: Any, **kwargs: Any
    ) -> SpecRuntimeState:
        drafter = self.draft_worker
        if speculative_num_steps == 0 and self._switches:
            drafter.kv_only = drafter.can_skip_drafts  # So this is what depth 0's graphs hold.
        try:
            return super().build_adaptive_runtime_state(speculative_num_steps, *args, **kwargs)
        finally:
            drafter.kv_only = False

    def _decide(self, load: Load) -> tuple[int, int]:
        if not self._auto:
            return self._deepest, 1
        choice = self._policy.decide(load, self._bursts.drag()) if self._policy else (0, 0)
        if self._ranks.world_size == 1:
            return choice
        # Between the hosts, so the device is not waited for.
        shared = torch.tensor(choice, device="cpu")
        torch.distributed.broadcast(shared, self._ranks.ranks[0], self._ranks.cpu_group)
        depth, rounds = shared.tolist()
        return depth, rounds

    @contextlib.contextmanager
    def _set_up_for(self, round_: Round, batch_size: int) -> Iterator[None]:
        drafter = self.draft_worker
        self._selector.depth = round_.depth
        self.activate_step_by_batch(batch_size)
        drafter.kv_only = round_.kv_only
        graphs = drafter.cuda_graph_runner_for_draft_extend
        if round_.depth == 0 and drafter.can_skip_drafts and not round_.kv_only:
            # The round before a resume wants the whole drafter, which these graphs do not hold.
            drafter.cuda_graph_runner_for_draft_extend = None
        try:
            yield
        finally:
            drafter.cuda_graph_runner_for_draft_extend = graphs

    def forward_batch_generation(
        self, batch: ScheduleBatch, *args: Any, **kwargs: Any
    ) -> GenerationBatchResult:
        round_ = None
        if self._schedule is None or not batch.forward_mode.is_decode():
            result = super().forward_batch_generation(batch, *args, **kwargs)
        else:
            requests = batch.reqs
            if self._policy is not None:
                self._bursts.record({request.rid: _tokens_left(request) for request in requests})
            round_ = self._schedule.next_round(
                [request.rid for request in requests], [request.seqlen for request in requests]
            )
            with self._set_up_for(round_, len(requests)):
                result = super().forward_batch_generation(batch, *args, **kwargs)
        if self._policy is not None:
            self._measure(self._policy, round_, result)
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
