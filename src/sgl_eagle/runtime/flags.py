"""The type and help text of each flag that the patches add to SGLang's `ServerArgs`.

SGLang builds its argparse options from these annotations. Every process imports this module before
it parses its arguments, so it must not import torch.
"""

from argparse import ArgumentTypeError
from typing import Annotated, Literal

from sglang.srt.arg_groups.arg_utils import Arg


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


BatchThresholdFlag = Annotated[
    int | None, "Do not draft for a decode batch of more than this many requests."
]
SpeculationFlag = Annotated[
    str | None,
    Arg(
        help="auto picks the fastest depth from 0 to --speculative-num-steps as it serves; "
        "on keeps that depth. Default: auto where depth can change.",
        choices=["auto", "on"],
    ),
]
WorkerFlag = Annotated[
    Literal["sgl-eagle", "stock"],
    "Whose EAGLE worker and sampler to run: sgl-eagle's or SGLang's own.",
]
KernelsFlag = Annotated[
    str | None,
    Arg(
        help="sgl-eagle's kernels. Default: triton on a GPU, torch on a CPU.",
        choices=["triton", "torch"],
    ),
]
CopyDraftsFlag = Annotated[
    str | None,
    Arg(
        help="Also draft by copying from earlier in the request. Default: on where it can run.",
        choices=["on", "off"],
    ),
]
WideDepthsField = Annotated[
    list[int] | None,
    Arg(help="The depths that only copies fill. Argument resolution sets it.", no_cli=True),
]
MemoryBudgetFlag = Annotated[
    float | None,
    "The GiB of each GPU that speculation's graphs and workspaces may take. Default: 3.",
]
RequestSizeFlag = Annotated[
    int | None,
    Arg(
        help="The largest request body, in MiB. Default: 32, or 512 for a multimodal model.",
        type_parser=_positive,
    ),
]
CpuOverlapFlag = Annotated[bool, "On a CPU, run the overlap scheduler, as a GPU does by default."]
