"""Each of SGLang's processes imports it anew, which is most of a CPU server's start."""

from sgl_eagle.patching import InsertAfter, Patch

PATCH = Patch(
    purpose="On a CPU, let `serve` fork the scheduler and the detokenizer",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file="srt/entrypoints/engine.py",
            scope="_set_envs_and_config",
            anchor='mp.set_start_method("spawn", force=True)',
            code="""
                if cfg.device == "cpu":
                    from sgl_eagle.runtime.cpu.ranks import fork_if_safe

                    fork_if_safe(cfg.dp_size)
            """,
        ),
    ),
)
