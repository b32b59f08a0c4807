"""Fill a corpus from a server, and stop soon if what it gives goes bad.

One bad reply proves nothing: a prompt can be too long, and a model may skip thinking. So after a
run of them the server is given a trial, on short questions that it answered well at the start.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from sgl_eagle.check.probe import PROMPTS
from sgl_eagle.client.http import RequestError, for_each
from sgl_eagle.client.prompts import Prompt
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.datagen.chat_template import Unusable, from_user
from sgl_eagle.datagen.corpus import Sample
from sgl_eagle.datagen.generation_client import Written

# A sample's id, and its prompt unless the target is to invent one.
Job = tuple[int, Prompt | None]

DOUBTS_BEFORE_TRIAL = 16
SKIPS_NAMED = 10
MISSING_REASONING = (
    "reasoning has gone missing: the server gave it before, and gives none now. Check its "
    "--reasoning-parser, its chat template and any proxy, or pass --allow-missing-reasoning."
)


class Writes(Protocol):
    async def write(self, number: int, given: Prompt | None, *, trial: bool = False) -> Written: ...


@dataclass
class CorpusTotals:
    """The whole corpus in the first three, and this run in the rest."""

    samples: int = 0
    tokens: int = 0
    truncated: int = 0
    written: int = 0
    with_reasoning: int = 0
    rebuilt: int = 0
    skipped: int = 0

    def count(self, sample: Sample) -> None:
        self.samples += 1
        self.tokens += len(sample.prompt_ids) + len(sample.response_ids)
        self.truncated += sample.truncated


async def trial(author: Writes, must_reason: bool) -> tuple[str, Written]:
    """A short question and its sample. Raises if none of them gives a good one."""
    for question in reversed(PROMPTS):
        try:
            sample = await author.write(0, from_user(question), trial=True)
        except Unusable as error:
            cause: SglEagleError = Unusable(f"even a short question gives no sample: {error}")
            continue
        if sample.reasoned or not must_reason:
            return question, sample
        cause = SglEagleError(MISSING_REASONING)
    raise cause


class GenerationLoop:
    def __init__(
        self,
        author: Writes,
        append: Callable[[Sample], None],
        totals: CorpusTotals,
        must_reason: bool,
    ) -> None:
        self._author = author
        self._append = append
        self._totals = totals
        self._must_reason = must_reason
        self._one_at_a_time = asyncio.Lock()
        # Since the last good sample: how many prompts gave none, and the samples with no reasoning,
        # which stay out of the corpus until the server has proved well.
        self._skips = 0
        self._held: list[Written] = []

    async def run(self, jobs: Iterable[Job], concurrency: int, bar: Any) -> None:
        async def work(job: Job) -> None:
            await self._collect(*job)
            totals = self._totals
            counts = {"truncated": totals.truncated, "skipped": totals.skipped}
            bar.set_postfix(counts, refresh=False)
            bar.update()

        await for_each(jobs, work, concurrency)
        if self._held or self._skips:
            await self._try_server()

    async def _attempt(self, number: int, prompt: Prompt | None) -> Written | SglEagleError:
        try:
            return await self._author.write(number, prompt)
        except (Unusable, RequestError) as error:
            if isinstance(error, RequestError) and not error.retryable:
                raise
            return error

    async def _collect(self, number: int, prompt: Prompt | None) -> None:
        outcome = await self._attempt(number, prompt)
        if isinstance(outcome, RequestError):
            # The server is gone, or has just come back, or fails on this prompt alone.
            async with self._one_at_a_time:
                await self._try_server()
            outcome = await self._attempt(number, prompt)
        async with self._one_at_a_time:
            if isinstance(outcome, SglEagleError):
                self._skip(number, outcome)
            else:
                self._held.append(outcome)
                if outcome.reasoned or not self._must_reason:
                    self._keep()
            if self._skips + len(self._held) >= DOUBTS_BEFORE_TRIAL:
                await self._try_server()

    async def _try_server(self) -> None:
        await trial(self._author, self._must_reason)
        self._keep()

    def _skip(self, number: int, cause: SglEagleError) -> None:
        self._skips += 1
        self._totals.skipped += 1
        if self._totals.skipped <= SKIPS_NAMED:
            say(f"skipped prompt {number + 1}: {cause}")

    def _keep(self) -> None:
        totals = self._totals
        for sample in self._held:
            self._append(sample)
            totals.count(sample)
            totals.written += 1
            totals.with_reasoning += sample.reasoned
            totals.rebuilt += sample.rebuilt
        self._held, self._skips = [], 0
