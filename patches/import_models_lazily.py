"""Use SGLang's own deferred model loading on a CPU, with a table that finds one model at a time."""

from sgl_eagle.patching import Patch, ReplaceStatement

PATCH = Patch(
    purpose="On a CPU, import only the model that is served",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream defers only beside an external model package",
    edits=(
        ReplaceStatement(
            file="srt/models/registry.py",
            anchor='ModelRegistry.register("sglang.srt.models")',
            code="""
                from sglang.srt.utils import is_cpu

                if is_cpu():
                    from sgl_eagle.runtime.cpu.models import LazyModels

                    ModelRegistry = _ModelRegistry(LazyModels(), _default_models_loaded=False)
                else:
                    ModelRegistry.register("sglang.srt.models")
            """,
        ),
    ),
)
