"""Each round's shape for a server that switches depth: the policy, its clock and the ranks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.runtime_context import get_disagg, get_parallel

from sgl_eagle.common.draft_shape import widest_batch
from sgl_eagle.runtime.speculation.clock import RoundClock
from sgl_eagle.runtime.speculation.policy.auto import AutoPolicy
from sgl_eagle.runtime.speculation.policy.bursts import Bursts
from sgl_eagle.runtime.speculation.policy.copies import COPYING_MATCH, copy_level
from sgl_eagle.runtime.speculation.policy.depths import Decision, Load, Round, Schedule, policy_arms
from sgl_eagle.runtime.speculation.policy.speedup import SpeedupEstimator


def _tokens_left(request: Any) -> int:
    return request.sampling_params.max_new_tokens - len(request.output_ids)


class RoundPlanner:
    def __init__(
        self, worker: Any, auto: bool, wide: Sequence[int], threshold: int | None, copies: Any
    ) -> None:
        """Call while the worker is at its deepest ordinary depth. `copies` may be None."""
        self._deepest, self._auto, self._wide = worker.speculative_num_steps, auto, wide
        self._context = worker.target_worker.model_config.context_len
        # Overlap runs a round past a request's end, so two rounds' drafts could pass the context.
        self._undrafted_end = 2 * (self._deepest + 1)
        self._copies = copies if auto else None
        self.arms = policy_arms(self._deepest, wide, worker.has_drafter)
        self._schedule = Schedule(self.arms, self._decide, threshold)
        # Clocks differ, and ranks at different depths would deadlock, so the first rank decides.
        self._tp_group = get_parallel().tp_group
        decides = auto and self._tp_group.rank_in_group == 0
        self._policy = AutoPolicy(self.arms) if decides else None
        self._clock = RoundClock(worker.device)
        self._speedup = SpeedupEstimator()
        self._decodes_only = get_disagg().disaggregation_mode == "decode"
        self._bursts = Bursts(self._deepest)
        self._requests: Sequence[Any] = ()
        self._wide_limit = 0

    def next_round(self, requests: Sequence[Any]) -> Round:
        if self._policy is not None:
            left = {request.rid: _tokens_left(request) for request in requests}
            # A separate decode server runs no prefill that would end its idle time.
            if self._decodes_only and self._bursts.all_new(left):
                self._clock.restart()
            self._bursts.record(left)
        lengths = [request.seqlen for request in requests]
        if self._context - max(lengths) <= self._undrafted_end:
            return Round(0, reason="context_end")
        copying = copy_level(self._copies.table.runs(requests)) if self._copies else 0
        self._requests, self._wide_limit = requests, self._widest(lengths) if copying else 0
        round_ = self._schedule.next_round(lengths, copying, self._wide_limit)
        return round_ if self._auto or round_.load is None else replace(round_, reason="fixed")

    def _widest(self, lengths: Sequence[int]) -> int:
        """The deepest wide round that has graphs for this batch, and stays within the context.

        `lengths` may be a round behind.
        """
        room = self._context - max(lengths) - max(self._wide, default=0) - 1
        fits = (depth for depth in self._wide if len(lengths) <= widest_batch(depth))
        return max((depth for depth in fits if depth < room), default=0)

    def _decide(self, load: Load) -> Decision:
        if not self._auto:
            return Decision(self._deepest, 1)
        decision = Decision(0, 0)
        if self._policy is not None:
            forecast = self._copies.forecast(self._requests) if self._copies else None
            streak, penalty = self._schedule.streak, self._bursts.tail_penalty()
            decision = self._policy.decide(load, streak, penalty, forecast, self._wide_limit)
        if self._tp_group.world_size == 1:
            return decision
        # The broadcast is on the CPU group, so it does not synchronise with the device.
        shared = torch.tensor(decision, device="cpu")
        torch.distributed.broadcast(shared, self._tp_group.ranks[0], self._tp_group.cpu_group)
        return Decision(*shared.tolist())

    @property
    def speedup(self) -> float | None:
        """Only the rank that decides has the costs, and only under `auto`."""
        return self._speedup.value

    def start_prefill(self) -> None:
        if self._policy is not None:
            self._clock.restart()

    def overhead(self, depth: int) -> AbstractContextManager[None]:
        """Times what an undrafted round does beyond a plain step."""
        return nullcontext() if depth or self._policy is None else self._clock.overhead()

    def record_pass(self, round_: Round | None) -> None:
        """Call on the forward stream after every pass, with None for a prefill."""
        if self._policy is None:
            return
        self._clock.mark(round_)
        for ended, seconds, overhead in self._clock.finished():
            if ended is None:
                self._speedup.record_prefill(seconds)
                continue
            cost = 1.0
            if ended.load is not None:
                self._policy.record_time(ended.load, ended.arm, seconds)
                cost = self._policy.cost(ended.load, ended.arm)
            if not ended.arm:
                self._speedup.record_overhead(overhead / max(seconds, 1e-9))
            self._speedup.record_time(ended, seconds, cost)

    def record_result(self, round_: Round, result: Any) -> None:
        if self._policy is None:
            return
        accepted = result.num_correct_drafts_per_req_cpu
        self._speedup.record_tokens(round_, 1 + sum(accepted) / len(accepted))
        if round_.load is None or not self.arms[round_.arm].steps:
            return
        if result.lookups is not None:
            pairs = zip(accepted, result.lookups, strict=True)
            accepted = [count for count, lookup in pairs if lookup.match < COPYING_MATCH]
        self._policy.record_acceptance(round_.load, round_.arm, accepted)
