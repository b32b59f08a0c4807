"""`drafter generate`'s reader, resume and dispatch, with a stub for its generation client.

As a script, it resumes two half-made corpora in a folder, and prints its peak memory after each.
"""

import asyncio
import re
import sys
from pathlib import Path

from tqdm import tqdm

from sgl_eagle.datagen.corpus import CorpusWriter, Sample
from sgl_eagle.datagen.generate import Backlog
from sgl_eagle.datagen.generation_client import GeneratedSample
from sgl_eagle.datagen.generation_loop import GenerationLoop


class StubGenerator:
    """`outcome_of` maps a sample's id, or None for a canary, to an error or whether it thinks."""

    def __init__(self, outcome_of=lambda number: True):
        self.outcome_of = outcome_of

    async def write(self, number, given, *, canary=False):
        if number % 7 == 0:
            await asyncio.sleep(0)  # Replies overtake each other.
        if isinstance(outcome := self.outcome_of(None if canary else number), Exception):
            raise outcome
        return GeneratedSample(number, [number], [7], False, reasoned=outcome, rebuilt=False)


def run_loop(out, generator, samples, file=None):
    backlog = Backlog(out, file, samples)
    with CorpusWriter(out, {}) as corpus:
        loop = GenerationLoop(generator, corpus.append, backlog.totals, must_reason=True)
        asyncio.run(loop.run(backlog.jobs(), 8, tqdm(disable=True)))
    return backlog.totals


def peak_bytes(folder, count):
    file, out = folder / f"prompts-{count}.txt", folder / f"corpus-{count}"
    with file.open("w") as lines:
        lines.writelines(f"What is the square of {n}? Show your working.\n" for n in range(count))
    with CorpusWriter(out, {}) as corpus:
        for number in range(0, count, 2):
            corpus.append(Sample(number, [1], [7], truncated=False))
    totals = run_loop(out, StubGenerator(), count, file)
    assert (totals.samples, totals.written) == (count, count // 2)
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    print(*(peak_bytes(Path(sys.argv[1]), int(count)) for count in sys.argv[2:]))
