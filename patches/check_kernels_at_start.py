"""Check the Triton kernels once the models are loaded, with or without speculation.

That is before memory is sized and before any CUDA graph could capture a wrong kernel.
"""

from sgl_eagle.patching import InsertAfter, Patch

PATCH = Patch(
    purpose="Compare the Triton kernels with their references at start, and else use torch",
    versions=">=0.5.23,<=1.0.1",
    upstream="specific to sgl-eagle",
    edits=(
        InsertAfter(
            file="srt/managers/scheduler.py",
            scope="Scheduler.init_model_worker",
            anchor="self.maybe_init_draft_worker()",
            code="""
                from sgl_eagle.runtime.speculation.self_check import check_kernels

                check_kernels(self.model_config, self.draft_worker)
            """,
        ),
    ),
)
