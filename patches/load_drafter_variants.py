"""SGLang's EAGLE-3 drafter is one architecture, and other trainers produce small variants of it.

Each is turned on by a key of the drafter's config, and a config without them runs as before.
"""

from sgl_eagle.patching import Append, InsertAfter, Patch, Prepend

LLAMA = "srt/models/llama_eagle3.py"
MLA = "srt/models/kimi_k25_eagle3.py"
RENAME = """
    from sgl_eagle.runtime.speculation.drafting.variants import renamed

    weights = renamed(weights, self.config)
"""

PATCH = Patch(
    purpose="Run the EAGLE-3 variants that speculators and SpecForge train",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(file=LLAMA, scope="LlamaForCausalLMEagle3.load_weights", code=RENAME),
        Prepend(file=MLA, scope="Eagle3DeepseekV2ForCausalLM.load_weights", code=RENAME),
        Append(
            file=LLAMA,
            scope="LlamaDecoderLayer.__init__",
            code="""
                from sgl_eagle.runtime.speculation.drafting.variants import configure_layer

                configure_layer(self, config)
            """,
        ),
        InsertAfter(
            file=LLAMA,
            scope="LlamaDecoderLayer.forward",
            anchor="hidden_states = self.hidden_norm(hidden_states)",
            code="""
                if self.norm_before_residual:
                    residual = hidden_states
            """,
        ),
        InsertAfter(
            file=LLAMA,
            scope="LlamaModel.forward",
            anchor="hidden_states_to_logits, hidden_states_to_aux = self.norm(...)",
            code="""
                if not getattr(self.config, "norm_before_head", True):
                    hidden_states_to_logits = hidden_states_to_aux
            """,
        ),
        Append(
            file=LLAMA,
            scope="LlamaForCausalLMEagle3",
            code="""
                def set_embed(self, embed):
                    if not getattr(self.config, "embed_requires_grad", False):
                        super().set_embed(embed)
            """,
        ),
    ),
)
