"""At depth 0 SGLang verifies one token, on the prefill kernels, and may wait for its length.

Let that round be the plain decode step.
"""

from sgl_eagle.patching import InsertAfter, InsertBefore, Patch, Prepend, ReplaceExpression

GRAPHS = "srt/model_executor/runner/decode_cuda_graph_runner.py"

PATCH = Patch(
    purpose="Run an undrafted round as a plain decode step, which waits for no length",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file=GRAPHS,
            scope="DecodeCudaGraphRunner.__init__",
            anchor="self.capture_forward_mode = ForwardMode.TARGET_VERIFY",
            code="""
                from sgl_eagle.runtime.speculation.undrafted import capture_as_decode

                capture_as_decode(self)
            """,
        ),
        Prepend(
            file=GRAPHS,
            scope="DecodeCudaGraphRunner.get_spec_info",
            code="""
                if self.capture_forward_mode.is_decode():
                    return None
            """,
        ),
        # A decode step's grammar must first read the result that is still queued.
        ReplaceExpression(
            file="srt/managers/tp_worker.py",
            scope="TpModelWorker._samples_behind_barrier",
            anchor="self.enable_spec",
            code="self.enable_spec and not batch.forward_mode.is_decode()",
        ),
        InsertBefore(
            file="srt/managers/overlap_utils.py",
            scope="FutureMap.resolve_seq_lens_cpu",
            anchor="if not self.needs_cpu_seq_lens: ...",
            code="""
                from sgl_eagle.runtime.speculation.undrafted import fill_known_lengths

                if fill_known_lengths(batch):
                    return
            """,
        ),
    ),
)
