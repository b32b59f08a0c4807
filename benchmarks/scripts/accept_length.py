"""A running server's greedy accept length, on every prompt of each file.

    sgl-eagle serve --speculation on
    python benchmarks/scripts/accept_length.py http://127.0.0.1:30000 FILE [FILE ...]

Nothing is timed, so the prompts go at once. The 95% confidence interval is a jackknife over them.
"""

import argparse
import asyncio
from pathlib import Path

from sgl_eagle.bench.report.intervals import ratio_of_sums
from sgl_eagle.client.http import Client
from sgl_eagle.client.prompts import read_prompts
from sgl_eagle.client.replies import CHAT, read_meta_info
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.keys import environment_key
from sgl_eagle.common.script import run_script


async def measure(url: str, file: Path, max_tokens: int) -> str:
    settings = {"max_tokens": max_tokens, "temperature": 0, "return_meta_info": True}
    bodies = [settings | prompt.body() for prompt in read_prompts(file)]
    async with Client(url, environment_key()) as client:
        answers = await asyncio.gather(*(client.post(CHAT, b) for b in bodies))
    counts = [read_meta_info(answer) for answer in answers]
    length = ratio_of_sums([[each.tokens for each in counts]], [[each.rounds for each in counts]])
    if length is None or length.low is None:
        raise SglEagleError(f"{file} gave too few rounds. Is the server speculating?")
    return f"{length.value:.3f} [{length.low:.3f}, {length.high:.3f}] over {len(bodies)} prompts"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    for file in arguments.files:
        figures = asyncio.run(measure(arguments.url, file, arguments.max_tokens))
        print(f"{file.name}: {figures}", flush=True)


if __name__ == "__main__":
    run_script(main)
