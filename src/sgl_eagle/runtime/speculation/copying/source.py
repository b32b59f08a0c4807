"""Copies as a source of drafts: the lookup before a verify, and what is learned after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sgl_eagle.kernels.copy_drafts import COPIED, COPY, FORK, MATCH, MAX_MATCH, RIVAL
from sgl_eagle.runtime.speculation.copying.lookup import LookupRunner
from sgl_eagle.runtime.speculation.copying.table import TableRow, TokenTable
from sgl_eagle.runtime.speculation.policy.copies import CopyEstimator, CopyForecast, Lookup
from sgl_eagle.runtime.speculation.policy.depths import RoundShape


@dataclass
class PendingLookup:
    """SGLang brings `report` to the host with the round's result."""

    shape: RoundShape
    rows: list[TableRow]
    report: Tensor

    def map_device_tensors(self, to_host: Callable[[Tensor], Tensor]) -> None:
        self.report = to_host(self.report)


class CopySource:
    def __init__(self, runner: Any, requests: int, max_steps: int, max_depth: int) -> None:
        """`runner` is the target's, and `requests` the most that a drafted batch may have."""
        width = runner.req_to_token_pool.req_to_token.shape[1]
        self.table = TokenTable(requests, width, runner.model_config.vocab_size, runner.device)
        self._lookup = LookupRunner(runner, self.table.tokens, max_steps, max_depth)
        self._estimator = CopyEstimator(MAX_MATCH, max_depth)
        self._in_flight: PendingLookup | None = None

    def look_up(
        self, batch: Any, chains: Tensor, shape: RoundShape
    ) -> tuple[Tensor, PendingLookup]:
        """The round's drafts. Each of `chains` is a request's newest token and its drafter's."""
        rows, min_match = self.table.rows_for(batch.reqs), self._estimator.min_match(shape)
        drafts, report = self._lookup(batch, [row.index for row in rows], chains, min_match)
        self._in_flight = PendingLookup(shape, rows, report.clone())
        return drafts[:, : shape.depth], self._in_flight

    def record(self, pending: PendingLookup, outputs: Sequence[Sequence[int]]) -> list[Lookup]:
        """`outputs` has the tokens that the round gave each request."""
        lookups = [
            Lookup(row[MATCH], row[FORK], row[RIVAL], bool(row[COPIED]), row[COPY:])
            for row in pending.report.tolist()
        ]
        before = [row.run for row in pending.rows]
        runs = self._estimator.record(pending.shape.steps, lookups, outputs, before)
        for row, run in zip(pending.rows, runs, strict=True):
            row.run = run
        if pending is self._in_flight:
            self._in_flight = None
        return lookups

    def forecast(self, requests: Sequence[Any]) -> CopyForecast:
        unseen = 0 if self._in_flight is None else self._in_flight.shape.depth + 1
        return self._estimator.forecast(self.table.runs(requests), unseen)
