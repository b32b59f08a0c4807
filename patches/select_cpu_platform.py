"""With no accelerator SGLang has no platform and cannot start. Give it the CPU."""

from sgl_eagle.patching import Append, InsertAfter, Patch, Prepend, ReplaceStatement

FIELDS = "srt/arg_groups/fields/device.py"

PATCH = Patch(
    purpose="Use the CPU when there is no accelerator, with settings that suit it",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream's CPU build needs Intel AMX kernels",
    edits=(
        ReplaceStatement(
            file="srt/platforms/__init__.py",
            scope="_resolve_platform",
            anchor="return SRTPlatform()",
            code="return CpuSRTPlatform()",
        ),
        # 0.5.23 asks an environment variable, not the platform.
        Prepend(
            versions="<1",
            file="srt/utils/common.py",
            scope="is_cpu",
            code="""
                if current_platform.is_cpu():
                    return True
            """,
        ),
        InsertAfter(
            file="srt/arg_groups/pipeline.py",
            scope="run_resolution_pipeline",
            anchor="run_hook(handle_missing_default_values, server_args)",
            code="""
                if cfg.device == "cpu":
                    from sgl_eagle.runtime.cpu.settings import resolve_cpu_settings

                    resolve_cpu_settings(server_args)
            """,
        ),
        Prepend(file=FIELDS, code="from sgl_eagle.runtime import flags"),
        Append(
            file=FIELDS, scope="Device", code="cpu_overlap_schedule: flags.CpuOverlapFlag = False"
        ),
    ),
)
