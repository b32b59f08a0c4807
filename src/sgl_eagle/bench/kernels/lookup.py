"""Count the bytes that the copy lookup loads for one long request, with a GPU's tiling.

Only Triton's interpreter can count, and it must be chosen before Triton is imported. So the count
runs in a child process.
"""

import json
import os
import subprocess
import sys
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from sgl_eagle.common.console import say
from sgl_eagle.kernels import copy_drafts
from sgl_eagle.kernels.support.catalog import SHAPES
from sgl_eagle.kernels.support.offline import count_passes

# In a checkout with nothing installed, `kernels/` lies outside the package.
_CHILD = f"""
import sys, sgl_eagle
sgl_eagle.__path__.append(sys.argv[1])
from {__name__} import print_example_count
print_example_count()
"""


@dataclass(frozen=True)
class LookupLoads:
    tokens: int
    one_pass_bytes: int
    loaded_bytes: int

    @property
    def passes(self) -> float:
        return self.loaded_bytes / self.one_pass_bytes

    def text(self) -> str:
        return (
            f"Counted under the interpreter, for one request of {self.tokens:,} tokens:\n"
            f"copy_drafts loads {self.loaded_bytes:,} bytes, and one pass is "
            f"{self.one_pass_bytes:,}: {self.passes:.2f} passes"
        )


def count_loads(*arguments: Tensor) -> LookupLoads:
    """What `copy_drafts` loads from its table, cached or not. Needs the interpreter."""
    table, lengths = arguments[0], arguments[2]
    call = partial(copy_drafts.copy_drafts, *arguments, tiling=copy_drafts.GPU_TILING)
    loaded = round(count_passes(call, table) * table.nbytes)
    return LookupLoads(int(lengths.sum()), copy_drafts.KERNEL.bytes_moved(*arguments), loaded)


def print_example_count() -> None:
    arguments = copy_drafts.KERNEL.example(SHAPES[0], 1, torch.device("cpu"))
    print(json.dumps(astuple(count_loads(*arguments))))


def count_example() -> LookupLoads | None:
    """None if the interpreter does not run here, as when NumPy is missing."""
    say("counting the loads of copy_drafts")
    child = subprocess.run(
        [sys.executable, "-c", _CHILD, Path(copy_drafts.__file__).parents[1]],
        env=os.environ
        | {
            "TRITON_INTERPRET": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONSAFEPATH": "1",
        },
        capture_output=True,
        text=True,
    )
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        say(f"left out the loads of copy_drafts: {reason}")
        return None
    return LookupLoads(*json.loads(child.stdout.splitlines()[-1]))
