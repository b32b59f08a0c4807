"""For DeepSeek, Kimi and GLM, SGLang takes layer ids for outputs only if the first is 1.

So the same ids would name other layers than for Llama. Let a config say that they name outputs.
"""

from sgl_eagle.patching import InsertAfter, Patch, ReplaceExpression

PATCH = Patch(
    purpose="Capture the same layers for a drafter in every family of target",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file="srt/model_executor/model_runner_components/spec_aux_hidden_state.py",
            scope="_resolve_eagle_aux_hidden_state",
            anchor="config.eagle_aux_hidden_state_layer_ids = eagle_config[...]",
            code="""
                if eagle_config.get("layer_ids_name_outputs"):
                    from sgl_eagle.runtime.speculation.drafting.config import mark_layer_outputs

                    mark_layer_outputs(config)
            """,
        ),
        *(
            ReplaceExpression(
                file=f"srt/models/{model}.py",
                anchor="layer_ids[0] == 1",
                code='getattr(layer_ids, "name_outputs", layer_ids[0] == 1)',
            )
            for model in ("deepseek_v2", "glm4_moe_lite")
        ),
    ),
)
