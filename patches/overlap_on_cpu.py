"""SGLang turns its overlap scheduler off when a CPU speculates, so a CPU could not test it."""

from sgl_eagle.patching import Patch, Prepend, ReplaceStatement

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
        Prepend(
            file="kernels/ops/speculative/gather_spec_extras.py",
            scope="gather_spec_extras",
            code="""
                if indices.is_cpu:
                    tables = (topk_p_buf, topk_index_buf, output_tokens_buf, hidden_states_buf)
                    return [None if table is None else table[indices] for table in tables]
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
