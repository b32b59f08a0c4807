"""What the drafter gains by sharing the target's noise, in tokens a round.

    python benchmarks/scripts/draft_noise.py [MODEL --drafter PATH] [--prompts FILE] [FLAGS]

One server runs for each strength of the noise, where 0 drafts the likeliest token. All get the same
prompts with the same seeds, so they write the same tokens and differ only in their rounds. Nothing
is timed, so a busy machine gives the same figures.
"""

import argparse
import asyncio
from pathlib import Path
from typing import NamedTuple

from sgl_eagle.bench.report.intervals import ratio_of_sums
from sgl_eagle.bench.sweep.workload import choose_prompts
from sgl_eagle.client.http import Client
from sgl_eagle.client.replies import read_meta_info
from sgl_eagle.common.script import run_script
from sgl_eagle.launch.options import Options, parse_options
from sgl_eagle.launch.private_server import private_server


class Generation(NamedTuple):
    text: str
    tokens: int  # Less the first, which the prefill draws.
    rounds: int


async def ask(client: Client, bodies: list[dict]) -> list[Generation]:
    async with client:
        answers = await asyncio.gather(*(client.post("/v1/chat/completions", b) for b in bodies))
    counts = map(read_meta_info, answers)
    return [
        Generation(answer["choices"][0]["message"]["content"], count.tokens, count.rounds)
        for answer, count in zip(answers, counts, strict=True)
    ]


def run(options: Options, strength: float, batches: list[list[dict]]) -> list[list[Generation]]:
    with private_server(options, {"SGL_EAGLE_DRAFT_NOISE": str(strength)}) as url:
        return [asyncio.run(ask(Client(url, options.api_key), batch)) for batch in batches]


def compare(replies: list[Generation], baseline: list[Generation]) -> str:
    """The interval is a jackknife over the prompts, each paired with itself."""
    (_, tokens, rounds), (_, base_tokens, base_rounds) = zip(*replies), zip(*baseline)  # noqa: B905
    ratio = ratio_of_sums([tokens, base_rounds], [rounds, base_tokens])
    if ratio is None or ratio.low is None:
        return "too few rounds"
    same = sum(a.text == b.text for a, b in zip(replies, baseline, strict=True))
    interval = f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"
    return f"{sum(tokens) / sum(rounds):>14.3f}  {interval}  {same} of {len(replies)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.6, 1.0])
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--strengths", type=float, nargs="+", default=[0.0, 0.75, 1.0])
    arguments, rest = parser.parse_known_args()
    options = parse_options([*rest, "--speculation=on", "--log-level=warning"])
    prompts = choose_prompts(arguments.prompts, seed=0)[0][: arguments.requests]
    shared = {
        "max_tokens": arguments.max_tokens,
        "top_p": arguments.top_p,
        "return_meta_info": True,
    }
    batches = [
        [shared | p.body() | {"temperature": t, "seed": n} for n, p in enumerate(prompts)]
        for t in arguments.temperatures
    ]
    runs = {strength: run(options, strength, batches) for strength in arguments.strengths}
    print("temperature  strength  tokens a round  ratio (95% interval)    same output")
    for n, temperature in enumerate(arguments.temperatures):
        for strength, replies in runs.items():
            figures = compare(replies[n], runs[arguments.strengths[0]][n])
            print(f"{temperature:>11}  {strength:>8}  {figures}")


if __name__ == "__main__":
    run_script(main)
