"""Add our flags to SGLang's own arguments, so that every entry point and every rank has them."""

from sgl_eagle.patching import Append, InsertBefore, Patch, Prepend, ReplaceExpression

FIELDS = "srt/arg_groups/fields/spec.py"

PATCH = Patch(
    purpose="Add --speculative-disable-batch-threshold and the --eagle-* flags",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream's --speculative-adaptive needs a table written by hand",
    edits=(
        Prepend(file=FIELDS, code="from sgl_eagle.runtime import flags"),
        Append(
            file=FIELDS,
            scope="Spec",
            code="""
                speculative_disable_batch_threshold: flags.BatchThresholdFlag = None
                eagle_speculation: flags.SpeculationFlag = None
                eagle_worker: flags.WorkerFlag = "sgl-eagle"
                eagle_kernels: flags.KernelsFlag = None
            """,
        ),
        Append(
            file=FIELDS,
            scope="Spec",
            code="""
                eagle_memory_budget: flags.MemoryBudgetFlag = None
                eagle_copy_drafts: flags.CopyDraftsFlag = None
                eagle_wide_depths: flags.WideDepthsField = None
            """,
        ),
        InsertBefore(
            file="srt/arg_groups/speculative_hook.py",
            scope="handle_speculative_decoding",
            anchor="algo = None",
            code="""
                from sgl_eagle.runtime.speculation.settings import resolve_speculation

                resolve_speculation(server_args)
            """,
        ),
        InsertBefore(
            file="srt/speculative/adaptive_spec_params.py",
            scope="_load_adaptive_config",
            anchor="with open(cfg_path) as f: ...",
            code="from sgl_eagle.runtime.speculation.settings import open_adaptive_table",
        ),
        ReplaceExpression(
            file="srt/speculative/adaptive_spec_params.py",
            scope="_load_adaptive_config",
            anchor="open(cfg_path)",
            code="open_adaptive_table(cfg_path)",
        ),
    ),
)
