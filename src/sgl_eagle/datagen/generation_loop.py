"""Fill a corpus from a server, and stop soon if what it gives goes bad.

One bad reply proves nothing: a prompt can be too long, and a model may skip thinking. So after a
run of them the server gets a canary request: a short question that it answered well at the start.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from sgl_eagle.check.probe import PROMPTS
from sgl_eagle.client.http import RequestError, for_each
from sgl_eagle.client.prompts import Conversation
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.datagen.chat_template import UnusablePromptError, from_user
from sgl_eagle.datagen.corpus import Sample
from sgl_eagle.datagen.generation_client import GeneratedSample

# A sample's id, and its prompt unless the target is to invent one.
Job = tuple[int, Conversation | None]

SUSPECTS_BEFORE_CANARY = 16
SKIPS_NAMED = 10
MISSING_REASONING = (
    "reasoning has gone missing: the server gave it before, and gives none now. Check its "
    "--reasoning-parser, its chat template and any proxy, or pass --allow-missing-reasoning."
)


class SampleGenerator(Protocol):
    async def write(
        self, number: int, given: Conversation | None, *, canary: bool = False
    ) -> GeneratedSample: ...


@dataclass
class CorpusTotals:
    """`samples`, `tokens` and `truncated` count the whole corpus, and the other fields this run."""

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


async def send_canary(generator: SampleGenerator, must_reason: bool) -> tuple[str, GeneratedSample]:
    """The first of the live check's questions that gives a good sample, and that sample."""
    for question in reversed(PROMPTS):
        try:
            sample = await generator.write(0, from_user(question), canary=True)
        except UnusablePromptError as error:
            cause: SglEagleError = UnusablePromptError(
                f"even a short question gives no sample: {error}"
            )
            continue
        if sample.reasoned or not must_reason:
            return question, sample
        cause = SglEagleError(MISSING_REASONING)
    raise cause


class GenerationLoop:
    def __init__(
        self,
        generator: SampleGenerator,
        append: Callable[[Sample], None],
        totals: CorpusTotals,
        must_reason: bool,
    ) -> None:
        self._author = generator
        self._append = append
        self._totals = totals
        self._must_reason = must_reason
        self._lock = asyncio.Lock()
        # Since the last good sample: how many prompts gave none, and the samples with no reasoning,
        # which stay out of the corpus until the server has passed a canary.
        self._skips = 0
        self._held: list[GeneratedSample] = []

    async def run(self, jobs: Iterable[Job], concurrency: int, bar: Any) -> None:
        async def work(job: Job) -> None:
            await self._run_job(*job)
            totals = self._totals
            counts = {"truncated": totals.truncated, "skipped": totals.skipped}
            bar.set_postfix(counts, refresh=False)
            bar.update()

        await for_each(jobs, work, concurrency)
        if self._held or self._skips:
            await self._check_server()

    async def _attempt(
        self, number: int, prompt: Conversation | None
    ) -> GeneratedSample | SglEagleError:
        try:
            return await self._author.write(number, prompt)
        except (UnusablePromptError, RequestError) as error:
            if isinstance(error, RequestError) and not error.retryable:
                raise
            return error

    async def _run_job(self, number: int, prompt: Conversation | None) -> None:
        outcome = await self._attempt(number, prompt)
        if isinstance(outcome, RequestError):
            # A canary tells a dead server from one that is back or fails on this prompt alone.
            async with self._lock:
                await self._check_server()
            outcome = await self._attempt(number, prompt)
        async with self._lock:
            if isinstance(outcome, SglEagleError):
                self._skip(number, outcome)
            else:
                self._held.append(outcome)
                if outcome.reasoned or not self._must_reason:
                    self._append_held()
            if self._skips + len(self._held) >= SUSPECTS_BEFORE_CANARY:
                await self._check_server()

    async def _check_server(self) -> None:
        await send_canary(self._author, self._must_reason)
        self._append_held()

    def _skip(self, number: int, cause: SglEagleError) -> None:
        self._skips += 1
        self._totals.skipped += 1
        if self._totals.skipped <= SKIPS_NAMED:
            say(f"skipped prompt {number + 1}: {cause}")

    def _append_held(self) -> None:
        totals = self._totals
        for sample in self._held:
            self._append(sample)
            totals.count(sample)
            totals.written += 1
            totals.with_reasoning += sample.reasoned
            totals.rebuilt += sample.rebuilt
        self._held, self._skips = [], 0
