"""Speculation against plain decoding for one user, with the default server's start time and memory.

    python benchmarks/single_stream.py PROMPTS.jsonl > benchmarks/single_stream.json

PROMPTS is in MT-Bench form: a JSON object a line, whose prompt is `turns[0]`. Both servers stay up,
and each prompt goes to one and then the other, in alternating order, with caches flushed. Run
nothing else on the machine meanwhile.
"""

import argparse
import contextlib
import json
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import requests
from transformers import AutoTokenizer

from sgl_eagle.console import progress
from sgl_eagle.drafter.target import free_port
from sgl_eagle.launch.options import DEFAULT_MODEL


class Arm:
    def __init__(self, process: subprocess.Popen[str], port: int, start_seconds: float) -> None:
        self._process = psutil.Process(process.pid)
        self._url = f"http://127.0.0.1:{port}"
        self.start_seconds = start_seconds
        self.runs: list[dict[str, Any]] = []

    def run(self, prompt: list[int], tokens: int) -> dict[str, Any]:
        requests.post(f"{self._url}/flush_cache?timeout=30").raise_for_status()
        body: dict[str, Any] = {
            "input_ids": prompt,
            "sampling_params": {"temperature": 0, "max_new_tokens": tokens},
        }
        start = time.perf_counter()
        response = requests.post(f"{self._url}/generate", json=body)
        seconds = time.perf_counter() - start
        response.raise_for_status()
        reply = response.json()
        rounds = reply["meta_info"].get("spec_verify_ct", 0)
        return {"seconds": seconds, "output": reply["output_ids"], "rounds": rounds}

    def memory_gb(self, measure: str) -> float:
        processes = [self._process, *self._process.children(recursive=True)]
        return sum(getattr(process.memory_full_info(), measure) for process in processes) / 1e9


@contextlib.contextmanager
def serve(*flags: str) -> Iterator[Arm]:
    port, start = free_port(), time.perf_counter()
    command = [str(Path(sys.executable).with_name("sgl-eagle")), "serve", f"--port={port}", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            if not process.stdout or not process.stdout.readline():
                sys.exit(f"`{' '.join(command)}` failed. Run it to see why.")
            yield Arm(process, port, time.perf_counter() - start)
        finally:
            process.terminate()


def ratio(above: np.ndarray, below: np.ndarray) -> dict[str, Any]:
    """A ratio of sums, with a 95% interval from resampling the prompts."""
    picks = np.random.default_rng(0).integers(len(above), size=(10_000, len(above)))
    interval = np.percentile(above[picks].sum(1) / below[picks].sum(1), [2.5, 97.5])
    return {"value": round(above.sum() / below.sum(), 3), "interval": interval.round(3).tolist()}


def summary(on: Arm, off: Arm) -> dict[str, Any]:
    tokens = [np.array([len(run["output"]) for run in arm.runs]) for arm in (on, off)]
    seconds = [np.array([run["seconds"] for run in arm.runs]) for arm in (on, off)]
    pairs = zip(on.runs, off.runs, strict=True)
    return {
        "pairs": len(on.runs),
        "equal_outputs": sum(ours["output"] == plain["output"] for ours, plain in pairs),
        # The first token comes from the prefill, not from a round.
        "accept_length": ratio(tokens[0] - 1, np.array([run["rounds"] for run in on.runs])),
        "speedup": ratio(seconds[1] / tokens[1].sum(), seconds[0] / tokens[0].sum()),
        "tokens_per_second_on": round(tokens[0].sum() / seconds[0].sum(), 1),
        "tokens_per_second_off": round(tokens[1].sum() / seconds[1].sum(), 1),
        "start_seconds": round(on.start_seconds, 1),
        "rss_gb": round(on.memory_gb("rss"), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Speculation against plain decoding, one user.")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    lines = arguments.prompts.read_text("utf-8-sig").splitlines()
    chats = [[{"role": "user", "content": json.loads(x)["turns"][0]}] for x in lines if x.strip()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    with serve() as on, serve("--speculation=off") as off:
        for arm in (on, off):
            arm.run(prompts[0], arguments.max_tokens)
        with progress("pairs", len(prompts), unit="pair") as bar:
            for number, prompt in enumerate(prompts):
                for arm in (on, off) if number % 2 else (off, on):
                    arm.runs.append(arm.run(prompt, arguments.max_tokens))
                bar.update()
        result = {
            "version": 1,
            "prompts": arguments.prompts.name,
            "max_tokens": arguments.max_tokens,
            "machine": f"{psutil.cpu_count()} cores, {platform.machine()}",
            "torch": version("torch"),
            **summary(on, off),
        }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
