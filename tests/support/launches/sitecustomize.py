"""With this folder on its PYTHONPATH, a server logs each kernel that Triton's interpreter runs.

With SPOIL_SAMPLER set, the Triton sampler is also wrong on the last rank. With SPOIL_COPIES, so
is the copy kernel. With SPOIL_ATTENTION, `verify_attention` is wrong on every rank.
"""

import os
import runpy
from pathlib import Path

_SPOILED_ON_LAST_RANK = {
    "SPOIL_SAMPLER": ("settle_kernel", "tokens_ptr"),
    "SPOIL_COPIES": ("fill_drafts_kernel", "drafts_ptr"),
}


def _watch(interpreter):
    runpy.run_path(Path(__file__).parents[1] / "interpreter.py")["patch_language_once_per_launch"]()
    run = interpreter.InterpretedFunction.run

    def watched(kernel, *arguments, **options):
        import torch.distributed as ranks

        run(kernel, *arguments, **options)
        print(f"Launched {kernel.__name__}\n", end="", flush=True)  # Ranks share the log.
        for variable, (name, output) in _SPOILED_ON_LAST_RANK.items():
            spoils = variable in os.environ and kernel.__name__ == name
            if spoils and ranks.get_rank() == ranks.get_world_size() - 1:
                arguments[kernel.arg_names.index(output)].bitwise_xor_(1)
        if "SPOIL_ATTENTION" in os.environ and kernel.__name__ == "merge_splits_kernel":
            arguments[kernel.arg_names.index("out_ptr")].neg_()

    interpreter.InterpretedFunction.run = watched


_after_import = runpy.run_path(str(Path(__file__).parents[1] / "after_import.py"))["after_import"]
_after_import("triton.runtime.interpreter", _watch)
