"""`drafter generate`'s reader, resume and dispatch, with a function in the place of its author.

As a script, it resumes two half-made corpora in a folder, and prints its peak memory after each.
"""

import asyncio
import re
import sys
from pathlib import Path

from tqdm import tqdm

from sgl_eagle.datagen.corpus import CorpusWriter, Sample
from sgl_eagle.datagen.generate import Backlog
from sgl_eagle.datagen.generation_client import Written
from sgl_eagle.datagen.generation_loop import GenerationLoop


class Scripted:
    """`fate` gives each sample's outcome, and a trial's for None: an error or whether it thinks."""

    def __init__(self, fate=lambda number: True):
        self.fate = fate

    async def write(self, number, given, *, trial=False):
        if number % 7 == 0:
            await asyncio.sleep(0)  # Replies overtake each other.
        if isinstance(outcome := self.fate(None if trial else number), Exception):
            raise outcome
        return Written(number, [number], [7], False, reasoned=outcome, rebuilt=False)


def collect(out, author, samples, file=None):
    backlog = Backlog(out, file, samples)
    with CorpusWriter(out, {}) as corpus:
        collector = GenerationLoop(author, corpus.append, backlog.totals, must_reason=True)
        asyncio.run(collector.run(backlog.jobs(), 8, tqdm(disable=True)))
    return backlog.totals


def peak_bytes(folder, count):
    file, out = folder / f"prompts-{count}.txt", folder / f"corpus-{count}"
    with file.open("w") as lines:
        lines.writelines(f"What is the square of {n}? Show your working.\n" for n in range(count))
    with CorpusWriter(out, {}) as corpus:
        for number in range(0, count, 2):
            corpus.append(Sample(number, [1], [7], truncated=False))
    totals = collect(out, Scripted(), count, file)
    assert (totals.samples, totals.written) == (count, count // 2)
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    print(*(peak_bytes(Path(sys.argv[1]), int(count)) for count in sys.argv[2:]))
