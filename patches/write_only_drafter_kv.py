"""When no draft is wanted, SGLang runs the whole drafter or lets its cache go stale.

Let an EAGLE-3 drafter's pass end once its K and V are stored. SGLang already marks such passes
with `kv_only`, for the prefill of some other drafters.
"""

from sgl_eagle.patching import AddArgument, InsertBefore, Patch, Prepend

LLAMA = "srt/models/llama_eagle3.py"
MLA = "srt/models/kimi_k25_eagle3.py"
HEAD = "srt/layers/logits_processor.py"
ASKED = 'getattr(forward_batch.spec_info, "kv_only", False)'
SKIP_FINAL_NORM = f"""
    if {ASKED}:
        return hidden_states, [hidden_states]
"""
FUSE = f"""
    if {ASKED} and input_embeds is None:
        from sgl_eagle.runtime.speculation.drafting.fused_kv import write_kv

        if output := write_kv(self, input_ids, positions, forward_batch):
            return output
"""

PATCH = Patch(
    purpose="Write only an EAGLE-3 drafter's K and V in prefill and in undrafted rounds",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream has such a pass for the prefill of DSA drafters",
    edits=(
        AddArgument(
            file="srt/speculative/eagle_draft_extend_cuda_graph_runner.py",
            scope="EAGLEDraftExtendCudaGraphRunner.capture_one_shape",
            anchor="EagleDraftExtendInput(...)",
            code='kv_only=getattr(self, "kv_only", False)',
        ),
        Prepend(file=LLAMA, scope="LlamaModel.forward", code=FUSE),
        Prepend(file=MLA, scope="Eagle3MLAModel.forward", code=FUSE),
        # Some drafters norm their residual, so the layer's own input is kept.
        Prepend(file=LLAMA, scope="LlamaDecoderLayer.forward", code="state = hidden_states"),
        InsertBefore(
            file=LLAMA,
            scope="LlamaDecoderLayer.forward",
            anchor="hidden_states = self.self_attn(...)",
            code=f"""
                if {ASKED}:
                    from sgl_eagle.runtime.speculation.drafting.kv_only import store_kv

                    store_kv(self.self_attn, positions, hidden_states, forward_batch)
                    return state, None
            """,
        ),
        InsertBefore(
            file=MLA,
            scope="Eagle3MLADecoderLayer.forward",
            anchor="attn_out = self.self_attn(...)",
            code=f"""
                if {ASKED}:
                    from sgl_eagle.runtime.speculation.drafting.kv_only import store_latent

                    store_latent(self.self_attn, positions, attn_input, forward_batch)
                    return residual, None
            """,
        ),
        *(
            InsertBefore(
                file=file,
                anchor="hidden_states_to_logits, hidden_states_to_aux = self.norm(...)",
                code=SKIP_FINAL_NORM,
            )
            for file in (LLAMA, MLA)
        ),
        Prepend(
            file=HEAD,
            scope="LogitsProcessor.forward",
            code="""
                if getattr(getattr(logits_metadata, "spec_info", None), "kv_only", False):
                    from sgl_eagle.runtime.speculation.drafting.kv_only import no_draft

                    return no_draft(hidden_states)
            """,
        ),
    ),
)
