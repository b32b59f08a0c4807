"""Run what a sweep still lacks: start each group of servers, warm up, measure and save."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgl_eagle.bench.sweep import servers
from sgl_eagle.bench.sweep.endpoint import COMMIT_FACTS, Endpoint
from sgl_eagle.bench.sweep.fit import describe_fit, fit_replay
from sgl_eagle.bench.sweep.load import ServerLostError, measure
from sgl_eagle.bench.sweep.replay import Replay
from sgl_eagle.bench.sweep.results import Cell, Point, Results, check_unchanged
from sgl_eagle.bench.sweep.schedule import Block, ServerGroup, remaining, set_aside_unfinished
from sgl_eagle.bench.sweep.sessions import Session, with_arrivals
from sgl_eagle.bench.sweep.workload import WARMUP, Workload
from sgl_eagle.client.http import RequestError
from sgl_eagle.common.console import progress, say
from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.launch.hardware import Hardware
from sgl_eagle.launch.plan import Plan


@dataclass
class Sweep:
    folder: Path
    results: Results
    workload: Workload | Replay
    hardware: Hardware
    # The launch plans by arm. Empty if the servers already run.
    plans: dict[str, Plan]
    api_key: str | None
    timeout: float

    def run(self) -> None:
        results = self.results
        set_aside_unfinished(results)
        if results.cells:
            say(f"{len(results.cells)} of {results.planned_cells} cells are in {self.folder}")
        for group in remaining(results):
            with contextlib.ExitStack() as stack:
                endpoints = {
                    arm: self._start_arm(arm, slot, stack) for slot, arm in enumerate(group.arms)
                }
                self._fit_workload(list(endpoints.values()))
                self._warm_up(group, endpoints)
                self._measure(group, endpoints)
            results.save(self.folder)

    def _start_arm(self, arm: str, slot: int, stack: contextlib.ExitStack) -> Endpoint:
        results, settings = self.results, self.results.settings
        if url := next(each.url for each in settings.arms if each.name == arm):
            endpoint = asyncio.run(Endpoint.connect(url, self.api_key, settings.model))
        else:
            say(f"starting {arm}")
            server = servers.start(arm, self.plans[arm], slot, self.hardware, self.folder)
            started = stack.enter_context(server)
            results.starts.append(started.record)
            endpoint = asyncio.run(Endpoint.connect(started.url, self.api_key))
        if endpoint.silently_greedy and any(settings.temperature):
            raise UsageError(
                f"{arm} runs SGLang's own worker on a CPU, which decodes greedily whatever the "
                "temperature. Measure it at --temperature 0."
            )
        known = results.servers.setdefault(arm, endpoint.facts)
        # The request limit depends on the free memory at each start, so it may differ on resuming.
        # And an older file has no commits.
        free = dict.fromkeys(["request_limit", *(COMMIT_FACTS.keys() - known.keys())])
        check_unchanged(known | free, endpoint.facts | free, f"{arm} was first measured with")
        return endpoint

    def _fit_workload(self, endpoints: list[Endpoint]) -> None:
        """What needs a tokenizer is asked of the first servers and stored, so all arms share it."""
        results, workload = self.results, self.workload
        if isinstance(workload, Replay):
            if results.replay_fit is None:
                results.replay_fit = fit_replay(workload, endpoints)
            self.workload = workload.cut_to(results.replay_fit.kept_turns)
            for note in describe_fit(results.replay_fit):
                say(note)
        elif any(results.settings.context) and results.characters_per_token is None:
            sample = workload.padding(4000, seed=0)
            results.characters_per_token = asyncio.run(endpoints[0].characters_per_token(sample))

    def _sessions(self, point: Point, repeat: int) -> list[Session]:
        if isinstance(self.workload, Replay):
            sessions = self.workload.sessions(point, repeat)
        else:
            bodies = self.workload.requests(point, repeat, self.results.characters_per_token or 0)
            sessions = [Session([body]) for body in bodies]
        if not point.request_rate:
            return sessions
        return with_arrivals(sessions, point.request_rate, f"{self.results.settings.seed} {repeat}")

    def _cell(self, arm: str, endpoint: Endpoint, block: Block) -> Cell:
        sessions = self._sessions(block.point, block.repeat)
        try:
            return asyncio.run(measure(endpoint, arm, block, sessions, self.timeout))
        except RequestError as error:
            if isinstance(error, ServerLostError) and block.repeat != WARMUP:
                self.results.set_aside.append(error.cell)
                self.results.save(self.folder)
            log = f"Its log is {servers.log_path(self.folder, arm)}. " if self.plans else ""
            raise SglEagleError(
                f"the server of {arm} failed at concurrency {block.point.concurrency}: {error}\n"
                f"{log}Finished cells are saved, and the same command resumes."
            ) from None

    def _warm_up(self, group: ServerGroup, endpoints: dict[str, Endpoint]) -> None:
        """Run each load once: kernels autotune by shape, and `auto` learns by batch size."""
        points = sorted({block.point for block in group.blocks})
        with progress("warm-up", len(points) * len(endpoints), unit="cell") as bar:
            for point in points:
                for arm, endpoint in endpoints.items():
                    cell = self._cell(arm, endpoint, Block(0, point, WARMUP, (arm,)))
                    if cell.failed == len(cell.outputs):
                        self._check_serves(arm, endpoint, point)
                    bar.update()

    def _check_serves(self, arm: str, endpoint: Endpoint, point: Point) -> None:
        """One bad prompt is a failure to count. If several fail alike, the sweep is pointless."""
        wider = point._replace(concurrency=max(point.concurrency, 8))
        cell = self._cell(arm, endpoint, Block(0, wider, WARMUP, (arm,)))
        if cell.failed == len(cell.outputs):
            context = f" with --context {point.context}" if point.context else ""
            raise SglEagleError(
                f"every warm-up request to {arm} failed{context}: {next(iter(cell.errors))}"
            )

    def _measure(self, group: ServerGroup, endpoints: dict[str, Endpoint]) -> None:
        results = self.results
        with progress("sweep", results.planned_cells, len(results.cells), unit="cell") as bar:
            for block in group.blocks:
                for arm in block.arms:
                    cell = self._cell(arm, endpoints[arm], block)
                    results.cells.append(cell)
                    results.save(self.folder)
                    self._show(cell, bar)

    def _show(self, cell: Cell, bar: Any) -> None:
        speed = sum(cell.tokens) / cell.seconds
        failed = sum(each.failed for each in self.results.cells)
        load = f"at {cell.request_rate:g}/s" if cell.request_rate else f"x{cell.concurrency}"
        status = f"{cell.arm} {load}: {speed:.0f} tokens/s"
        bar.set_postfix_str(status + (f", {failed} failed" if failed else ""), refresh=False)
        bar.update()
