"""The requests of a cell. They depend on the settings, the point and the repeat, never the arm."""

import hashlib
import heapq
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sgl_eagle.bench.sweep.results import FILE, Point, PromptSet, SweepSettings, load
from sgl_eagle.client.prompts import Conversation
from sgl_eagle.client.prompts.legacy import PromptSource, read_as_begun
from sgl_eagle.common.errors import UsageError

# These prompts are model-written, and were never used to train a drafter.
BUILTIN = Path(__file__).with_name("prompts.txt")
MAX_PROMPTS = 10_000
WARMUP = -1  # The repeat number of a warm-up cell.


def digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:length]


class _PromptSample(NamedTuple):
    prompts: list[Conversation]
    digest: str


def _begun_digest(out: Path | None) -> str | None:
    """The digest of the prompts that the sweep in `out` has measured, if it has."""
    if out and (out / FILE).exists() and ((found := load(out)).cells or found.set_aside):
        return found.settings.prompts.digest
    return None


def choose_prompts(
    path: Path | None, seed: int, column: str | None = None, out: Path | None = None
) -> tuple[list[Conversation], PromptSet]:
    """A seeded sample in a seeded order, since files are often sorted by topic.

    A sweep that was begun in the folder `out` gets the prompts that it began with.
    """
    if column and not path:
        raise UsageError("--prompt-column names a column of --prompts FILE, so give that too")

    def sample(read: PromptSource) -> _PromptSample:
        numbered = enumerate(read())
        drawn = heapq.nsmallest(MAX_PROMPTS, numbered, key=lambda each: digest([seed, each[0]]))
        prompts = [prompt for _, prompt in drawn]
        return _PromptSample(prompts, digest([prompt.identity() for prompt in prompts]))

    chosen = read_as_begun(path or BUILTIN, column, _begun_digest(out), sample)
    name = path.name if path else "built-in"
    return chosen.prompts, PromptSet(name=name, count=len(chosen.prompts), digest=chosen.digest)


@dataclass(frozen=True)
class Workload:
    settings: SweepSettings
    prompts: list[Conversation]

    def padding(self, characters: int, seed: int) -> str:
        """Other prompts in a random order: real text, which no two requests share as a prefix."""
        rng = random.Random(seed)
        # The seed in the first line keeps prefixes distinct, even if there is only one prompt.
        lines = [f"Notes {seed}:"]
        length = 0
        while length < characters:
            lines.append(rng.choice(self.prompts).messages[-1]["content"])
            length += len(lines[-1]) + 1
        return "\n".join(lines)[:characters]

    def requests(self, point: Point, repeat: int, characters_per_token: float) -> list[dict]:
        """Bodies for the chat route. Each repeat takes the next prompts in order."""
        settings = self.settings
        count = point.concurrency * (1 if repeat == WARMUP else settings.requests_per_user)
        bodies = []
        for number in range(repeat * count, (repeat + 1) * count):
            prompt = self.prompts[number % len(self.prompts)]
            messages = list(prompt.messages)
            seed = int(digest([settings.seed, number], 7), 16)
            if point.context:
                padding = self.padding(round(point.context * characters_per_token), seed)
                # Tool results may follow the user's last message.
                at = max(n for n, message in enumerate(messages) if message["role"] == "user")
                text = f"{padding}\n\nLeave those notes aside.\n\n{messages[at]['content']}"
                messages[at] = messages[at] | {"content": text}
            body = prompt.body() | {
                "messages": messages,
                "max_tokens": settings.warmup_tokens if repeat == WARMUP else settings.max_tokens,
                "temperature": point.temperature,
            }
            if point.temperature:
                body |= {"top_p": settings.top_p, "seed": seed}
            bodies.append(body)
        return bodies
