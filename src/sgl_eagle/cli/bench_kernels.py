"""`sgl-eagle bench kernels`. It needs only torch and Triton: see benchmarks/bench_kernels.py."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from sgl_eagle.cli.values import comma_list, number
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError, UsageError

TIMED_BATCHES = [1, 4, 16, 64, 256]
COMPILED_BATCHES = [1, 256]


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sgl-eagle bench kernels",
        description="On a GPU, check each Triton kernel and time it against SGLang and FlashInfer, "
        "or else torch. Without one, compile each for sm_90, sm_100 and sm_120.",
    )
    names = comma_list(str.lower)
    parser.add_argument("--kernel", metavar="A,B", type=names, help="only these (default: all)")
    parser.add_argument("--shape", metavar="A,B", type=names, help="only these (default: all)")
    parser.add_argument(
        "--batch",
        metavar="N,N",
        type=comma_list(number(int, 1, 1024)),
        help="requests at once (default: 1,4,16,64,256 when timing, and 1,256 when compiling)",
    )
    parser.add_argument("--compile", action="store_true", help="do as without a GPU")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    return parser.parse_args(argv)


def _choose(flag: str, names: list[str] | None, known: Sequence[Any]) -> list[Any]:
    by_name = {each.name: each for each in known}
    for name in names or ():
        if name not in by_name:
            raise UsageError(f"{flag} takes {', '.join(by_name)}, not {name!r}")
    return [by_name[name] for name in names or by_name]


def run(argv: Sequence[str]) -> int:
    arguments = _parse(argv)

    import torch
    import triton

    from sgl_eagle.bench.kernels import builds, lookup, times
    from sgl_eagle.kernels import copy_drafts
    from sgl_eagle.kernels.support.catalog import KERNELS, SHAPES

    kernels = _choose("--kernel", arguments.kernel, KERNELS)
    shapes = _choose("--shape", arguments.shape, SHAPES)
    if not any(kernel.serves(shape) for kernel in kernels for shape in shapes):
        raise UsageError(f"{kernels[0].name} has no use in {shapes[0].name}. Leave out --shape.")
    if triton.knobs.runtime.interpret:
        raise UsageError(
            "Triton's interpreter can neither time nor compile. Unset TRITON_INTERPRET."
        )
    report: builds.CompileReport | times.TimingReport
    if arguments.compile or not torch.cuda.is_available():
        say("compiling only: nothing is timed" + ("" if arguments.compile else " without a GPU"))
        report = builds.build(kernels, shapes, arguments.batch or COMPILED_BATCHES)
    else:
        report = times.measure(kernels, shapes, arguments.batch or TIMED_BATCHES)
    loads = lookup.count_example() if copy_drafts.KERNEL in kernels else None
    versions = {"version": 1, "torch": torch.__version__, "triton": triton.__version__}
    if arguments.json:
        counted = {"copy_lookup": dataclasses.asdict(loads)} if loads else {}
        print(json.dumps(versions | dataclasses.asdict(report) | counted, indent=2))
    else:
        print(f"torch {torch.__version__}, Triton {triton.__version__}\n\n{report.text()}")
        if loads:
            print(f"\n{loads.text()}")
    if report.faults:
        raise SglEagleError("\n  ".join(["some kernels are not fit to use:", *report.faults]))
    return 0
