"""`drafter generate`: the target answers the prompts of a file, or ones that it invents.

A drafter is judged on the target's own text, so that is what it should learn from.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgl_eagle import check
from sgl_eagle.client.http import Client, server_root
from sgl_eagle.client.prompts import read_prompts
from sgl_eagle.common.console import progress, say
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.formats import check_same_settings, exclusive
from sgl_eagle.datagen.chat_template import Template, Unusable
from sgl_eagle.datagen.corpus import CorpusWriter, begun, read_header, read_samples
from sgl_eagle.datagen.generation_client import GenerationClient
from sgl_eagle.datagen.generation_loop import (
    MISSING_REASONING,
    CorpusTotals,
    GenerationLoop,
    Job,
    trial,
)
from sgl_eagle.datagen.sets import IdSet, SeenPrompts
from sgl_eagle.datagen.settings import GenerateSettings
from sgl_eagle.launch.options import Options
from sgl_eagle.launch.private_server import serve_target, target_model

CHECK_SECONDS = 120
_ABOUT_REASONING = ("reasoning", "tags", "answers")


@dataclass(frozen=True)
class TargetServer:
    """Whom to ask, and how. With no `url`, the target gets a server of its own."""

    url: str | None = None
    served_model: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    allow_missing_reasoning: bool = False


def _survey(prompts: Path) -> tuple[int, str]:
    """How many prompts there are, and their digest. A bad line stops the run before it starts."""
    if prompts.exists() and not prompts.is_file():
        raise SglEagleError(f"--prompts {prompts} must be a plain file, since it is read twice")
    count, whole = 0, hashlib.sha256()
    for prompt in read_prompts(prompts):
        count += 1
        whole.update(repr(prompt).encode())
    return count, whole.hexdigest()[:16]


class Backlog:
    """What the corpus `out` holds, and what it lacks of its first `samples`."""

    def __init__(self, out: Path, prompts: Path | None, samples: int) -> None:
        self.prompts = prompts
        self.digest: str | None
        available, self.digest = _survey(prompts) if prompts else (samples, None)
        if available > samples:
            say(f"{prompts} has {available:,} prompts, and --samples takes the first {samples:,}")
        self.total = min(samples, available)
        self.header = read_header(out) if begun(out) else {}
        self.totals, self.finished, self._done = CorpusTotals(), 0, IdSet()
        self.seen_prompts = None if prompts else SeenPrompts()
        for sample in read_samples(out) if self.header else ():
            self._done.add(sample.id)
            self.totals.count(sample)
            self.finished += sample.id < self.total
            if self.seen_prompts:
                self.seen_prompts.add(sample.prompt_ids)

    def jobs(self) -> Iterator[Job]:
        given = read_prompts(self.prompts) if self.prompts else itertools.repeat(None)
        numbered = zip(range(self.total), given, strict=False)
        return (job for job in numbered if job[0] not in self._done)


@dataclass
class _Run:
    target: Options
    source: TargetServer
    settings: GenerateSettings
    out: Path
    backlog: Backlog

    def made_with(self) -> dict[str, Any]:
        """Without --target, the model is known only once the server has named it."""
        known = self.target.model or not self.source.url
        return {
            **({"model": target_model(self.target).name} if known else {}),
            "max_tokens": self.settings.max_tokens,
            "temperature": self.settings.temperature,
            "seed": self.settings.seed,
            "prompts": self.backlog.digest,
            "chat_template_kwargs": self.source.template_kwargs or None,
        }

    async def _check(self, url: str) -> check.CheckReport:
        """Slow, rambling or badly streamed replies do not spoil a corpus, so they only warn."""
        source = self.source
        asking = check.ProbeSettings(
            model=source.served_model,
            template_kwargs=source.template_kwargs,
            max_tokens=min(self.settings.max_tokens, check.ProbeSettings.max_tokens),
            timeout=min(self.settings.timeout, CHECK_SECONDS),
        )
        report = await check.check_server(url, asking, self.target.api_key)
        fatal = ("health", *(() if source.allow_missing_reasoning else _ABOUT_REASONING))
        if failed := [name for name in report.failed if name in fatal]:
            way_out = "" if "health" in failed else "\nTo go on anyway: --allow-missing-reasoning"
            raise SglEagleError(f"the server failed its check:\n{report.as_text()}{way_out}")
        for name in ("health", "reasoning"):
            say(f"{name + ':':<12} {report.checks[name].detail}")
        for name in report.failed:
            say(f"{'warning:':<12} {report.checks[name].detail}. {report.checks[name].fix}")
        return report

    async def _rehearse(
        self, author: GenerationClient, template: Template, must_reason: bool, named: bool
    ) -> None:
        """Go the whole way for one question, which shows how this server is to be asked."""
        try:
            question, sample = await trial(author, must_reason)
        except Unusable:
            author.extensions = False
            question, sample = await trial(author, must_reason)
        how = "rebuilt from the text" if sample.rebuilt else "from the server"
        say(f"{'token ids:':<12} {how}")
        inventing = not self.backlog.prompts
        if self.source.url and (named or inventing) and not sample.rebuilt:
            size = len(template.tokenizer)
            if max(sample.prompt_ids) >= size or question not in template.decode(sample.prompt_ids):
                raise SglEagleError(
                    f"the server's token ids are not those of {self.target.model}. "
                    "Give the model that it serves as --target."
                )
        if inventing:
            try:
                await author.invent(0, 0)
            except Unusable as error:
                raise SglEagleError(f"{error}\nIt cannot invent prompts: give --prompts.") from None

    async def fill(self, url: str) -> None:
        source, backlog, named = self.source, self.backlog, bool(self.target.model)
        report = await self._check(url)
        if source.url and not named:
            self.target = dataclasses.replace(self.target, model=report.model)
        thinks = bool(report.reasoning_fields)
        if backlog.header.get("reasoning") and not thinks and not source.allow_missing_reasoning:
            raise SglEagleError(MISSING_REASONING)
        must_reason = thinks and not source.allow_missing_reasoning
        trusted = "--trust-remote-code" in self.target.rest
        template = Template(target_model(self.target), trusted, source.template_kwargs)
        async with Client(url, self.target.api_key, self.settings.timeout) as client:
            author = GenerationClient(client, template, self.settings, str(report.model))
            author.seen_prompts = backlog.seen_prompts
            await self._rehearse(author, template, must_reason, named)
            with (
                CorpusWriter(self.out, self.made_with(), {"reasoning": thinks}) as corpus,
                progress("generate", backlog.total, backlog.finished) as bar,
            ):
                collector = GenerationLoop(author, corpus.append, backlog.totals, must_reason)
                await collector.run(backlog.jobs(), self.settings.concurrency, bar)


def generate(
    target: Options,
    out: Path,
    settings: GenerateSettings,
    prompts: Path | None = None,
    source: TargetServer | None = None,
) -> CorpusTotals:
    """Bring the corpus `out` up to `settings.samples` samples, or to the end of `prompts`."""
    source = source or TargetServer()
    url = server_root(source.url) if source.url else None
    if not url:  # Our own server does not come back once it is gone.
        settings = dataclasses.replace(settings, retries=min(settings.retries, 2))
    with exclusive(out), contextlib.ExitStack() as stack:
        backlog = Backlog(out, prompts, settings.samples)
        run, totals = _Run(target, source, settings, out, backlog), backlog.totals
        if backlog.header:
            check_same_settings(backlog.header, run.made_with(), out)
        if backlog.finished == backlog.total:
            return totals
        try:
            asyncio.run(run.fill(url or stack.enter_context(serve_target(target)).url))
        except SglEagleError as error:
            if not totals.written:
                raise
            raise SglEagleError(
                f"{error}\n{out} keeps its {totals.samples:,} samples. Run this again to resume."
            ) from None
    if not totals.samples:
        raise SglEagleError(f"none of the {backlog.total:,} prompts gave a sample")
    return totals
