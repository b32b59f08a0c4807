"""The time of a plain step, or of a round at one depth, for a target with dummy weights."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import LlamaConfig

from gpu.server import NO_PREFILL_GRAPHS, BundleServer, finish, path_faults, report, serving
from sgl_eagle.checkpoint.writer import drafter_config
from support import tiny

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMALL = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
USERS = [1, 2, 4, 8, 16, 32, 64]
SHORT, LONG, PAIRS = 8, 72, 3


def write_models(folder: Path, shape: dict[str, Any]) -> tuple[Path, Path]:
    """Only configs and a tokenizer: the server makes up the weights."""
    target, drafter = tiny.llama(folder)
    config = LlamaConfig(**shape, max_position_embeddings=2048).to_dict()
    config |= {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    count = shape["num_hidden_layers"]
    draft = drafter_config(config, [2, count // 2, count - 3], min(32_000, shape["vocab_size"]))
    for model, settings in ((target, config), (drafter, draft)):
        (model / "model.safetensors").unlink()
        (model / "config.json").write_text(json.dumps(settings))
    return target, drafter


def run_batch(server: BundleServer, prompts: list[list[int]], tokens: int) -> tuple[float, int]:
    """The seconds, and the fewest rounds that any request took."""
    started = time.perf_counter()
    replies = server.generate(prompts, [{"max_new_tokens": tokens}] * len(prompts))
    seconds = time.perf_counter() - started
    return seconds, min(each["meta_info"].get("spec_verify_ct") or tokens - 1 for each in replies)


def time_rounds(server: BundleServer, prompts: list[list[int]]) -> list[str]:
    """A long batch's time less a short one's is all decode. The prefix cache holds the prompts."""
    times: dict[int, float] = {}
    ranges: dict[int, list[float]] = {}
    faults = []
    run_batch(server, prompts, SHORT)
    for users in USERS:
        run_batch(server, prompts[:users], SHORT)  # Triton may compile for a new batch size.
        samples = []
        for _ in range(PAIRS):
            (short, few), (long, many) = (
                run_batch(server, prompts[:users], tokens) for tokens in (SHORT, LONG)
            )
            samples.append(round(1000 * (long - short) / (many - few), 3))
        if many < 0.9 * LONG:
            faults.append(f"at {users} users, accepted drafts let the batch shrink while timed")
        times[users], ranges[users] = statistics.median(samples), [min(samples), max(samples)]
        report(round_ms=times, round_ms_range=ranges)
    return faults


def measure(name: str, small: bool, folder: Path) -> list[str]:
    target, drafter = write_models(folder, SMALL if small else LLAMA_8B)
    context = 32 if small else 512
    flags = [target, "--load-format=dummy", NO_PREFILL_GRAPHS, "--cuda-graph-bs-decode", *USERS]
    flags += [f"--max-running-requests={USERS[-1]}", "--max-total-tokens=65536"]
    depth = name.removeprefix("depth-")
    if name != "plain":
        # Dummy weights repeat themselves, and accepted copies would leave few rounds to time.
        flags += ["--drafter", drafter, "--speculation=on", "--copy-drafts=off"]
        held_off = ["--speculative-num-steps=1", "--speculative-disable-batch-threshold=0"]
        flags += held_off if depth == "0" else [f"--speculative-num-steps={depth}"]
    report(model="small" if small else "Llama-3-8B's shape", prompt_tokens=context)
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 259), k=context) for _ in range(USERS[-1])]
    with serving(**{name: flags}) as (server,):
        server.wait_until_ready()
        faults = time_rounds(server, prompts)
        state = server.state()
    report(server=state)
    if name != "plain":
        ran = [each for each, rounds in state["speculation"]["rounds_by_depth"].items() if rounds]
        if ran != [depth]:
            faults.append(f"{name} ran rounds at depths {ran}")
    return [*faults, *path_faults(name, state)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="plain, or depth-N")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        finish(measure(options.name, options.small, Path(scratch)))
