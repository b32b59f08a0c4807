"""Add our flags to SGLang's own arguments, so that every entry point and every rank has them."""

from sgl_eagle.patching import Append, InsertBefore, Patch, ReplaceExpression

PATCH = Patch(
    purpose="Add --speculative-disable-batch-threshold and the --eagle-* flags",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream's --speculative-adaptive needs a table written by hand",
    edits=(
        Append(
            file="srt/arg_groups/fields/spec.py",
            scope="Spec",
            code="""
                speculative_disable_batch_threshold: A[
                    Optional[int],
                    "Do not draft for a decode batch of more than this many requests.",
                ] = None
                eagle_speculation: A[
                    Optional[str],
                    Arg(
                        help="auto picks the fastest depth from 0 to --speculative-num-steps as "
                        "it serves; on keeps that depth. Default: auto where depth can change.",
                        choices=["auto", "on"],
                    ),
                ] = None
                eagle_worker: A[
                    Literal["sgl-eagle", "stock"],
                    "Whose EAGLE worker and sampler to run: sgl-eagle's or SGLang's own.",
                ] = "sgl-eagle"
                eagle_kernels: A[
                    Optional[str],
                    Arg(
                        help="sgl-eagle's kernels. Default: triton on a GPU, torch on a CPU.",
                        choices=["triton", "torch"],
                    ),
                ] = None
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
