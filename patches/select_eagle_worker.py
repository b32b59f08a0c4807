"""Run our subclass of SGLang's EAGLE worker.

Registering it as a platform worker would make SGLang turn runtime-state switching off.
"""

from sgl_eagle.patching import InsertBefore, Patch, ReplaceStatement

PATCH = Patch(
    purpose="Run sgl-eagle's worker for EAGLE and EAGLE-3, unless --eagle-worker is stock",
    versions="==1.0.1",
    upstream="specific to sgl-eagle",
    edits=(
        InsertBefore(
            file="srt/speculative/spec_info.py",
            scope="SpeculativeAlgorithm.create_worker",
            anchor="return EAGLEWorkerV2",
            code="""
                if cfg.eagle_worker == "sgl-eagle":
                    from sgl_eagle.speculation.worker import EagleWorker

                    return EagleWorker
            """,
        ),
        # A load that hovers at the threshold switches on every step.
        ReplaceStatement(
            file="srt/speculative/eagle_worker_v2.py",
            scope="EAGLEWorkerV2.apply_runtime_state",
            anchor="log_info_on_rank0(...)",
            code='logger.debug("Draft depth is now %d", state.speculative_num_steps)',
        ),
    ),
)
