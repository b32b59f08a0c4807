"""The copy lookup at 256,000 tokens: the Triton kernel's passes, and the CPU kernel's time.

TRITON_INTERPRET=1 python benchmarks/scripts/copy_lookup.py
"""

import statistics
import sys
import sysconfig
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from transformers import AutoTokenizer

from sgl_eagle.bench.kernels.lookup import count_loads
from sgl_eagle.bench.report.intervals import ratio_of_sums
from sgl_eagle.common.columns import in_columns
from sgl_eagle.kernels.copy_drafts import EXAMPLE_TOKENS, KERNEL, MAX_MATCH, batch_of
from sgl_eagle.kernels.support.catalog import SHAPES
from sgl_eagle.launch.options import DEFAULT_MODEL
from sgl_eagle.runtime.cpu.kernels.copy_drafts import copy_drafts

WINDOWS, REPEATS, CALLS = 8, 30, 32


def ending_with_root(tokens: Tensor) -> tuple[Tensor, ...]:
    table = tokens[None].to(torch.int32, copy=True)
    return batch_of(table, [0], [len(tokens) - 1], [[int(tokens[-1])]])


def python_source() -> list[tuple[Tensor, ...]]:
    """Windows of the standard library, as the default model tokenizes it."""
    tokenizer: Any = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text() for file in files)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    windows = tokens.unfold(0, EXAMPLE_TOKENS + 1, (len(tokens) - EXAMPLE_TOKENS) // WINDOWS)
    return [ending_with_root(window) for window in windows[:WINDOWS]]


def broken_runs() -> Tensor:
    """Nearly every position matches the suffix, each for another length, and none in full."""
    tokens = (torch.arange(EXAMPLE_TOKENS + 1) % MAX_MATCH == 0).int()
    tokens[-1] = 0
    return tokens


def microseconds(cases: list[tuple[Tensor, ...]]) -> float:
    """The thread's own time, so that waiting for a shared core does not count."""
    timers = [timeit.Timer(partial(copy_drafts, *case), timer=time.thread_time) for case in cases]
    return 1e6 * statistics.mean(timer.timeit(CALLS) / CALLS for timer in timers)


def main() -> None:
    if not triton.knobs.runtime.interpret:
        sys.exit("Only the interpreter can count loads. Set TRITON_INTERPRET=1.")
    texts = {
        "Python source": python_source(),
        "Zipf's law": [KERNEL.example(SHAPES[0], 1, torch.device("cpu"))],
        "one token": [ending_with_root(torch.zeros(EXAMPLE_TOKENS + 1))],
        "broken runs": [ending_with_root(broken_runs())],
    }
    # The texts take turns, and the first turn only warms up.
    _, *turns = ([microseconds(cases) for cases in texts.values()] for _ in range(1 + REPEATS))
    lines = []
    for (name, cases), times in zip(texts.items(), zip(*turns, strict=True), strict=True):
        passes = [count_loads(*case).passes for case in cases]
        mean = ratio_of_sums([times], [[1] * REPEATS])
        assert mean is not None
        interval = f"{mean.value:.0f} [{mean.low:.0f}, {mean.high:.0f}]"
        lines.append([name, f"{statistics.mean(passes):.2f}", f"{max(passes):.2f}", interval])
    print(in_columns(["tokens", "mean passes", "most", "CPU us"], lines))


if __name__ == "__main__":
    main()
