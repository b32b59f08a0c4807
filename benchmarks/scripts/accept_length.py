"""A running server's greedy accept length, on every prompt of each file.

    sgl-eagle serve --speculation on
    python benchmarks/scripts/accept_length.py http://127.0.0.1:30000 FILE [FILE ...]

Nothing is timed, so the prompts go at once. The interval is a jackknife over them.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from sgl_eagle.bench.report.intervals import ratio_of_sums
from sgl_eagle.client.http import Client
from sgl_eagle.client.prompts import read_prompts
from sgl_eagle.common.errors import SglEagleError


async def measure(url: str, file: Path, max_tokens: int) -> str:
    settings = {"max_tokens": max_tokens, "temperature": 0, "return_meta_info": True}
    bodies = [settings | {"messages": prompt} for prompt in read_prompts(file)]
    async with Client(url) as client:
        answers = await asyncio.gather(*(client.post("/v1/chat/completions", b) for b in bodies))
    counts = [answer["choices"][0]["meta_info"] for answer in answers]
    tokens = [count["completion_tokens"] - 1 for count in counts]  # The prefill draws the first.
    length = ratio_of_sums([tokens], [[count.get("spec_verify_ct", 0) for count in counts]])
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
    try:
        main()
    except SglEagleError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
