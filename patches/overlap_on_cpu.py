"""SGLang turns its overlap scheduler off when a CPU speculates, so a CPU could not test it."""

from sgl_eagle.patching import InsertAfter, Patch, ReplaceStatement

PATCH = Patch(
    purpose="Let a CPU speculate under the overlap scheduler",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        ReplaceStatement(
            file="srt/arg_groups/speculative_hook.py",
            scope="_handle_eagle_family",
            anchor="_disable_overlap_schedule_for_cpu(server_args)",
            code="pass",
        ),
        InsertAfter(
            file="kernels/ops/speculative/gather_spec_extras.py",
            anchor="def gather_spec_extras(...): ...",
            code="""
                from sglang.srt.utils import is_cpu

                if is_cpu():
                    from sgl_eagle.runtime.cpu.slots import gather_spec_extras
            """,
        ),
        # The next replay rewrites a graph's outputs before the scheduler reads this result.
        ReplaceStatement(
            file="srt/utils/device.py",
            scope="async_d2h",
            anchor="return tensor",
            code="return tensor.clone()",
        ),
    ),
)
