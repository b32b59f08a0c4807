"""The sweep's client against SGLang's load generator: both should find the same throughput.

    sgl-eagle serve --speculation on &
    python benchmarks/scripts/load_generator.py http://127.0.0.1:30000

The two take turns at sending the same prompts in the same order, with a flushed cache. The
generator imports `datasets`, which only the [cuda] extra brings: pip install datasets
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from sgl_eagle.bench.report.intervals import ratio_of_sums
from sgl_eagle.bench.sweep.endpoint import Endpoint
from sgl_eagle.bench.sweep.load import measure
from sgl_eagle.bench.sweep.results import Point
from sgl_eagle.bench.sweep.schedule import Block
from sgl_eagle.bench.sweep.sessions import Session
from sgl_eagle.bench.sweep.workload import choose_prompts
from sgl_eagle.client.http import server_root
from sgl_eagle.common.keys import environment_key
from sgl_eagle.launch.server import tree_environment
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree


def ours(endpoint: Endpoint, bodies: list[dict], users: int) -> tuple[int, float]:
    block = Block(0, Point(0, 0, users), 0, ("server",))
    sessions = [Session([body]) for body in bodies]
    cell = asyncio.run(measure(endpoint, "server", block, sessions, timeout=600))
    if cell.errors:
        sys.exit(f"requests failed: {cell.errors}")
    return sum(cell.tokens), cell.seconds


def theirs(endpoint: Endpoint, bodies: list[dict], users: int) -> tuple[int, float]:
    asyncio.run(endpoint.begin_cell())
    with tempfile.TemporaryDirectory() as folder:
        requests, result = Path(folder, "requests.jsonl"), Path(folder, "result.jsonl")
        # Without the usage, the generator takes every reply to be as long as its limit.
        usage = {"stream_options": {"include_usage": True}}
        requests.write_text("".join(json.dumps(body | usage) + "\n" for body in bodies))
        command = [
            *(sys.executable, "-m", "sglang.benchmark.server_traffic", "--backend=sglang-oai-chat"),
            *(f"--base-url={endpoint.url}", "--dataset-name=openai", f"--dataset-path={requests}"),
            *(f"--num-prompts={len(bodies)}", f"--max-concurrency={users}", "--warmup-requests=0"),
            *("--disable-ignore-eos", f"--output-file={result}"),
        ]
        environment = tree_environment(patched_tree(find_source()), {})
        if endpoint.api_key:
            environment["OPENAI_API_KEY"] = endpoint.api_key
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stdout + run.stderr)
        figures = json.loads(result.read_text())
    return figures["total_output_tokens"], figures["duration"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Check the sweep against SGLang's load generator.")
    parser.add_argument("url")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=6)
    arguments = parser.parse_args()
    endpoint = asyncio.run(Endpoint.connect(server_root(arguments.url), environment_key()))
    bodies = [
        prompt.body() | {"max_tokens": arguments.max_tokens, "temperature": 0}
        for prompt in choose_prompts(None, seed=0)[0][: arguments.requests]
    ]
    ours(endpoint, bodies, arguments.concurrency)
    clients = {"sweep": ours, "generator": theirs}
    tokens: dict[str, list[int]] = {name: [] for name in clients}
    seconds: dict[str, list[float]] = {name: [] for name in clients}
    for repeat in range(arguments.repeats):
        for name in sorted(clients, reverse=bool(repeat % 2)):
            count, took = clients[name](endpoint, bodies, arguments.concurrency)
            tokens[name].append(count)
            seconds[name].append(took)
            print(f"{name:<10} {count} tokens, {count / took:.1f} tokens/s", flush=True)
    ratio = ratio_of_sums(
        [tokens["sweep"], seconds["generator"]], [tokens["generator"], seconds["sweep"]]
    )
    print(f"sweep over generator: {ratio}")


if __name__ == "__main__":
    main()
