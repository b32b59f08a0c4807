"""The requests of a cell. They depend on the settings, the point and the repeat, never the arm."""

import hashlib
import heapq
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgl_eagle.bench.sweep.results import Point, PromptSet, SweepSettings
from sgl_eagle.client.prompts import Prompt, read_prompts

# These prompts are model-written, and were never used to train a drafter.
BUILTIN = Path(__file__).with_name("prompts.txt")
MAX_PROMPTS = 10_000
WARMUP = -1  # The repeat number of a warm-up cell.


def digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:length]


def choose_prompts(path: Path | None, seed: int) -> tuple[list[Prompt], PromptSet]:
    """A seeded sample in a seeded order, since files are often sorted by topic."""
    numbered = enumerate(read_prompts(path or BUILTIN))
    sample = heapq.nsmallest(MAX_PROMPTS, numbered, key=lambda each: digest([seed, each[0]]))
    prompts = [prompt for _, prompt in sample]
    name = path.name if path else "built-in"
    return prompts, PromptSet(name=name, count=len(prompts), digest=digest(prompts))


@dataclass(frozen=True)
class Workload:
    settings: SweepSettings
    prompts: list[Prompt]

    def padding(self, characters: int, seed: int) -> str:
        """Other prompts in a random order: real text, which no two requests share as a prefix."""
        rng = random.Random(seed)
        # The seed in the first line keeps prefixes distinct, even if there is only one prompt.
        lines = [f"Notes {seed}:"]
        length = 0
        while length < characters:
            lines.append(rng.choice(self.prompts)[-1]["content"])
            length += len(lines[-1]) + 1
        return "\n".join(lines)[:characters]

    def requests(self, point: Point, repeat: int, characters_per_token: float) -> list[dict]:
        """Bodies for the chat route. Each repeat takes the next prompts in order."""
        settings = self.settings
        count = point.concurrency * (1 if repeat == WARMUP else settings.requests_per_user)
        bodies = []
        for number in range(repeat * count, (repeat + 1) * count):
            *history, question = self.prompts[number % len(self.prompts)]
            seed = int(digest([settings.seed, number], 7), 16)
            if point.context:
                padding = self.padding(round(point.context * characters_per_token), seed)
                text = f"{padding}\n\nLeave those notes aside.\n\n{question['content']}"
                question = {"role": "user", "content": text}
            body = {
                "messages": [*history, question],
                "max_tokens": settings.warmup_tokens if repeat == WARMUP else settings.max_tokens,
                "temperature": point.temperature,
            }
            if point.temperature:
                body |= {"top_p": settings.top_p, "seed": seed}
            bodies.append(body)
        return bodies
