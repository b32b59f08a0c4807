"""Speculation on and off give the same tokens, greedy and seeded, while the depth changes."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from gpu.server import NO_PREFILL_GRAPHS, ON_GPU, BundleServer, finish, path_faults, report, serving
from support import tiny

CASES: dict[str, tuple[Callable[[Path], tuple[Path, Any]], list[str]]] = {
    "llama": (tiny.llama, [NO_PREFILL_GRAPHS]),
    "mla": (tiny.deepseek, [NO_PREFILL_GRAPHS]),
    "copy": (lambda folder: (tiny.llama(folder)[0], "copy"), [NO_PREFILL_GRAPHS]),
    "llama-prefill-graphs": (tiny.llama, ["--cuda-graph-max-bs-prefill=64"]),
}
THRESHOLD = 4
# In half precision a near tie depends on the batch's shape, so the servers run in float32. With
# CUDA graphs of only these sizes, some batches are padded.
FLAGS = [
    "--dtype=float32",
    "--max-total-tokens=8192",
    "--max-running-requests=8",
    *("--cuda-graph-bs-decode", "1", "2", "4", "8"),
]
SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 3.0},
    {"temperature": 4.0, "top_p": 0.8},
    {"temperature": 9.0, "top_k": 3},
    {"temperature": 5.0, "min_p": 0.2},
]
Batch = tuple[list[list[int]], list[dict[str, Any]]]


def batches(seeded: bool) -> Iterator[Batch]:
    """Requests end one by one, so a large batch falls below the threshold and drafting resumes."""
    for number, size in enumerate([1, 1, 1, 1, 2, 3, 4, 7, 8, 1, 6]):
        samplings: list[dict[str, Any]] = [{"max_new_tokens": 24 + 6 * n} for n in range(size)]
        for seed, sampling in enumerate(samplings if seeded else [], 9 * number):
            sampling |= {**SAMPLINGS[seed % len(SAMPLINGS)], "sampling_seed": seed}
        yield tiny.prompts(size, seed=number), samplings


def outputs(server: BundleServer, seeded: bool) -> list[list[int]]:
    return [reply["output_ids"] for each in batches(seeded) for reply in server.generate(*each)]


def differences(kind: str, plain: list[list[int]], drafted: list[list[int]]) -> Iterator[str]:
    for number, (off, on) in enumerate(zip(plain, drafted, strict=True)):
        if off != on:
            at = next(n for n, token in enumerate(off) if on[n : n + 1] != [token])
            yield f"{kind} reply {number} parts at token {at}: off {off[at:][:3]}, on {on[at:][:3]}"


def worst_shortfall(target: Path, greedy: list[list[int]]) -> float:
    """How far below the top logit of transformers, on the CPU, any greedy token lies."""
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    prompts = [prompt for batch, _ in batches(seeded=False) for prompt in batch]
    worst = 0.0
    for prompt, output in zip(prompts, greedy, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
        worst = max(worst, (logits.amax(1) - logits[range(len(output)), output]).max().item())
    return worst


def drafting_faults(kind: str, before: Any, after: Any) -> Iterator[str]:
    """Equality shows little unless drafts were accepted and the depth changed."""
    if after["switches"] - before.get("switches", 0) < 2:
        yield f"the depth did not change in the {kind} requests"
    if sum(after["accepted_by_position"]) == sum(before.get("accepted_by_position", [])):
        yield f"no draft was accepted in the {kind} requests"


def uses_verify_attention(log: str) -> bool:
    return "Using verify_attention" in log and "verify_attention does not cover" not in log


def compare(case: str, folder: Path) -> list[str]:
    write, flags = CASES[case]
    target, drafter = write(folder)
    plain = [target, *FLAGS, *flags]
    drafting = [*plain, "--drafter", drafter, f"--speculative-disable-batch-threshold={THRESHOLD}"]
    faults: list[str] = []
    with serving(off=plain, on=drafting) as (off, on):
        # Plain decoding is judged first, as it shows whether the stand-ins are at fault.
        off.wait_until_ready()
        expected = {"greedy": outputs(off, seeded=False), "seeded": outputs(off, seeded=True)}
        shortfall = worst_shortfall(target, expected["greedy"])
        report(off=off.state(), logits_below_transformers=shortfall)
        if not shortfall <= 0.01:
            faults.append(f"plain decoding took a token {shortfall:.3f} below transformers' top")
        on.wait_until_ready()
        for kind, replies in expected.items():
            before = on.state()["speculation"] or {}
            found = list(differences(kind, replies, outputs(on, seeded=kind == "seeded")))
            report(**{kind: f"{len(replies) - len(found)} of {len(replies)} replies are equal"})
            faults += [*found, *drafting_faults(kind, before, on.state()["speculation"])]
        report(on=on.state())
        if not on.state()["speculation"]["by_source"]["copy"]["accepted"]:
            faults.append("no copy draft was accepted")
        if ON_GPU and case == "mla" and not uses_verify_attention(on.log):
            faults.append("the verify ran SGLang's attention kernel, not verify_attention")
        for server in (off, on):
            state = server.state()
            faults += path_faults(server.name, state)
            wants_graphs = ON_GPU and NO_PREFILL_GRAPHS not in flags
            if wants_graphs and not state["passes"].get("prefill_cuda_graph"):
                faults.append(f"{server.name} ran no prefill in a graph")
    return faults


if __name__ == "__main__":
    # Plain TF32 keeps 10 bits of a float32 matmul's inputs, and "ieee" takes minutes to compile.
    os.environ["TRITON_F32_DEFAULT"] = "tf32x3"
    with tempfile.TemporaryDirectory() as scratch:
        finish(compare(sys.argv[1], Path(scratch)))
