"""SGLang bars a CPU from its CUDA graph runners. Give them a CPU backend, and lift the checks."""

from sgl_eagle.patching import (
    InsertAfter,
    Patch,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
)

WORKER = "srt/speculative/eagle_worker_v2.py"
CAPTURE = "EagleDraftWorker._capture_cuda_graphs"

PATCH = Patch(
    purpose="On a CPU, capture decode, verify, draft and draft-extend with SGLang's graph runners",
    versions="==1.0.1",
    upstream="not submitted; upstream's CPU graphs are another runner, on torch.compile",
    edits=(
        InsertAfter(
            file="srt/arg_groups/pipeline.py",
            scope="run_resolution_pipeline",
            anchor="run_hook(handle_cpu_backends, server_args)",
            code="""
                if cfg.device == "cpu":
                    from sgl_eagle.runtime.cpu.settings import resolve_cpu_graphs

                    resolve_cpu_graphs(server_args)
            """,
        ),
        ReplaceExpression(
            file="srt/arg_groups/attention_hook.py",
            anchor='attention_backend == "torch_native"',
            code='attention_backend == "torch_native" and cfg.device != "cpu"',
        ),
        Prepend(
            file="srt/model_executor/runner_backend/utils.py",
            scope="resolve_decode_backend",
            code="""
                if cuda_graph_runner.model_runner.device == "cpu":
                    from sgl_eagle.runtime.cpu.graphs.backend import CpuGraphBackend

                    return CpuGraphBackend()
            """,
        ),
        ReplaceStatement(
            file="srt/model_executor/model_runner_components/cuda_graph_setup.py",
            scope="capture_decode_graph",
            anchor='if getattr(model_runner, "device", None) == "cpu": ...',
            code="pass",
        ),
        ReplaceExpression(
            file="srt/model_executor/model_runner.py",
            scope="ModelRunner._forward_raw",
            anchor="forward_batch.forward_mode.is_cpu_graph",
            code="forward_batch.forward_mode.is_cuda_graph",
        ),
        InsertAfter(
            file="srt/model_executor/runner/base_cuda_graph_runner.py",
            anchor="def freeze_gc(...): ...",
            code="""
                from sglang.srt.utils import is_cpu

                if is_cpu():
                    from sgl_eagle.runtime.cpu.memory import freeze_gc
            """,
        ),
        # torch names CUDA as its device module whenever it was built for CUDA.
        ReplaceExpression(
            file="srt/distributed/parallel_state.py",
            scope="GroupCoordinator.graph_capture",
            anchor="get_current_device_stream_fast()",
            code='stream if self.device.type == "cpu" else get_current_device_stream_fast()',
        ),
        ReplaceExpression(file=WORKER, scope=CAPTURE, anchor="_is_cpu", code="False"),
        InsertAfter(
            file=WORKER,
            scope=CAPTURE,
            anchor="Device2DraftCudaGraphRunner = ...",
            code='Device2DraftCudaGraphRunner["cpu"] = EAGLEDraftCudaGraphRunner',
        ),
        InsertAfter(
            file=WORKER,
            scope=CAPTURE,
            anchor="supports_cuda_draft_extend_graph = ...",
            code="""
                Device2ExtendCudaGraphRunner["cpu"] = EAGLEDraftExtendCudaGraphRunner
                supports_cuda_draft_extend_graph |= _is_cpu
            """,
        ),
        # As on a GPU, a chain's slots are planned once for the draft, the verify and the extend.
        ReplaceExpression(
            file="srt/speculative/eagle_worker_common.py",
            scope="prepare_for_draft",
            anchor="not _is_cpu",
            code="True",
        ),
        # This loop over the experts stands in for a GPU's fused kernel.
        InsertAfter(
            file="srt/layers/moe/fused_moe_native.py",
            anchor="def moe_forward_native(...): ...",
            code="""
                from sglang.srt.utils import is_cpu

                if is_cpu():
                    from sgl_eagle.runtime.cpu.graphs.capture import leaf

                    moe_forward_native = leaf(moe_forward_native)
            """,
        ),
    ),
)
