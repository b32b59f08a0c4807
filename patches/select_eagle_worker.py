"""Run our subclass of SGLang's EAGLE worker.

Registering it as a platform worker would make SGLang turn runtime-state switching off.
"""

from sgl_eagle.patching import (
    Append,
    InsertAfter,
    InsertBefore,
    Patch,
    ReplaceExpression,
    ReplaceStatement,
)

WORKER = "srt/speculative/eagle_worker_v2.py"

PATCH = Patch(
    purpose="Run sgl-eagle's worker for EAGLE and EAGLE-3, unless --eagle-worker is stock",
    versions=">=0.5.23,<=1.0.1",
    upstream="specific to sgl-eagle",
    edits=(
        InsertBefore(
            file="srt/speculative/spec_info.py",
            scope="SpeculativeAlgorithm.create_worker",
            anchor="return EAGLEWorkerV2",
            code="""
                if cfg.eagle_worker == "sgl-eagle":
                    from sgl_eagle.runtime.speculation.worker import EagleWorker

                    return EagleWorker
            """,
        ),
        ReplaceExpression(
            file=WORKER,
            scope="EAGLEWorkerV2.__init__",
            anchor="EagleDraftWorker",
            code="self.draft_worker_class",
        ),
        Append(file=WORKER, scope="EAGLEWorkerV2", code="draft_worker_class = EagleDraftWorker"),
        # Under overlap a result is read a round late, when the depth may have changed.
        Append(
            file="srt/managers/utils.py",
            scope="GenerationBatchResult",
            code="""
                on_verified: Optional[object] = None
                pending_lookup: Optional[object] = None
                lookups: Optional[list] = None
                drafter_steps: int = 0
            """,
        ),
        Append(
            file="srt/managers/utils.py",
            scope="GenerationBatchResult",
            code="""
                depth_reason: str = "fixed"
                estimated_speedup: Optional[float] = None
            """,
        ),
        InsertAfter(
            file="srt/managers/scheduler_components/batch_result_processor.py",
            anchor="self.model_worker.on_verify_complete_cpu(...)",
            code="""
                if result.on_verified is not None:
                    result.on_verified(result)
            """,
        ),
        # A load that hovers at the threshold switches on every step.
        ReplaceStatement(
            file=WORKER,
            scope="EAGLEWorkerV2.apply_runtime_state",
            anchor="log_info_on_rank0(...)",
            code='logger.debug("Draft depth is now %d", state.speculative_num_steps)',
        ),
        # Each switch would also add an entry to a log that is never emptied.
        ReplaceStatement(
            file="srt/runtime_context.py",
            versions=">=1",
            scope="RuntimeContext.override",
            anchor="self._overrides_log.append((source, dict(fields)))",
            code="""
                if (source, fields) in self._overrides_log:
                    self._overrides_log.remove((source, fields))
                self._overrides_log.append((source, dict(fields)))
            """,
        ),
    ),
)
