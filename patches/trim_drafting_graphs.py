"""A batch above the threshold is never drafted, so its drafting graphs would only take memory.

SGLang's runtime states take a list of sizes, but its graph runners do not read it.
"""

from sgl_eagle.patching import InsertAfter, Patch, Prepend, ReplaceExpression
from sgl_eagle.patching.edits import Edit

EAGER = "srt/model_executor/runner/eager_runner.py"


def _trim(file: str, scope: str, anchor: str) -> InsertAfter:
    code = """
        from sgl_eagle.runtime.speculation.budget import trim_graph_sizes

        self.capture_bs = trim_graph_sizes(self.capture_bs)
    """
    return InsertAfter(file=file, scope=f"{scope}.__init__", anchor=anchor, code=code)


def _cover(file: str, scope: str, arguments: str, of: str = "") -> tuple[Edit, ...]:
    """These multiply the widest round's tokens by the largest batch, which never meet."""
    path, code = f"srt/{file}.py", "from sgl_eagle.runtime.speculation.budget import covering_width"
    widest = f"max_speculative_num_draft_tokens({of})"
    call = f"covering_width({widest}, {arguments})"
    return (
        Prepend(file=path, scope=scope, versions=">=1", code=code),
        ReplaceExpression(file=path, scope=scope, versions=">=1", anchor=widest, code=call),
    )


PATCH = Patch(
    purpose="Capture no drafting graphs for batches above the threshold",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        _trim(
            "srt/model_executor/runner/decode_cuda_graph_runner.py",
            "DecodeCudaGraphRunner",
            "self.capture_bs, self.compile_bs = get_batch_sizes_to_capture(...)",
        ),
        _trim(
            "srt/speculative/eagle_draft_cuda_graph_runner.py",
            "EAGLEDraftCudaGraphRunner",
            "self.capture_bs, _ = get_batch_sizes_to_capture(...)",
        ),
        _trim(
            "srt/speculative/eagle_draft_extend_cuda_graph_runner.py",
            "EAGLEDraftExtendCudaGraphRunner",
            "self.capture_bs, _ = get_batch_sizes_to_capture(...)",
        ),
        # The buffer of logits, which all graphs share, is sized for the widest of them.
        InsertAfter(
            file="srt/model_executor/model_runner.py",
            scope="ModelRunner.max_decode_logits_rows",
            versions=">=1",
            anchor="capture_bs, _ = get_batch_sizes_to_capture(...)",
            code="""
                from sgl_eagle.runtime.speculation.budget import trim_graph_sizes

                capture_bs = trim_graph_sizes(capture_bs, num_tokens_per_req)
            """,
        ),
        # So is the workspace of the PCIe all-reduce.
        ReplaceExpression(
            file="srt/model_executor/runner/base_runner.py",
            scope="BaseRunner._widest_decode_rows",
            versions=">=1",
            anchor="max(capture_bs) * tokens_per_req",
            code="mr.max_decode_logits_rows()",
        ),
        # Verifying 2,048 requests to tune the kernels would take 5 GiB for Kimi's logits alone.
        Prepend(
            file=EAGER,
            scope="EagerRunner._autotune_buffers",
            versions=">=1",
            code="from sgl_eagle.runtime.speculation.budget import warm_up_batch",
        ),
        ReplaceExpression(
            file=EAGER,
            scope="EagerRunner._autotune_buffers",
            versions=">=1",
            anchor="self._eager_max_bs",
            code="warm_up_batch(mr, self._eager_max_bs)",
            count=2,
        ),
        *_cover(
            "arg_groups/moe_hook",
            "_decode_graph_dispatch_tokens_per_rank",
            "graph_bs, view",
            of="server_args",
        ),
        *_cover(
            "model_executor/runner/base_runner",
            "BaseRunner._decode_autotune_num_tokens",
            "batch_size",
        ),
        *_cover(
            "model_executor/runner/flashinfer_autotune",
            "_megamoe_autotune",
            "mr.max_running_requests",
        ),
        *_cover("layers/attention/dsa_backend", "_prims_ts_decode_max_rows", "requests"),
    ),
)
