"""Pack weights for oneDNN once, instead of on every multiplication."""

from sgl_eagle.patching import Append, InsertBefore, Patch

PATCH = Patch(
    purpose="On a CPU, pre-pack weights for oneDNN, and shorten the norms and RoPE between them",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream packs only for Intel AMX",
    edits=(
        *Append(
            file="srt/model_executor/model_runner.py",
            scope="ModelRunner._prepare_loaded_model",
            code="""
                if self.device == "cpu":
                    from sgl_eagle.cpu.layers import shorten_layers
                    from sgl_eagle.cpu.linear import pack_linear_layers

                    shorten_layers(self.model)
                    pack_linear_layers(self.model, self.is_draft_worker)
            """,
        ).before("1", scope="ModelRunner.initialize"),
        *InsertBefore(
            file="srt/layers/logits_processor.py",
            scope="LogitsProcessor._compute_lm_head",
            anchor="lhs = hidden_states.to(lm_head.weight.dtype)",
            code="""
                if hidden_states.is_cpu:
                    from sgl_eagle.cpu.linear import head_logits

                    return head_logits(hidden_states, lm_head, getattr(self, "narrow_head", False))
            """,
        ).before("1", anchor="logits = torch.matmul(hidden_states.to(lm_head.weight.dtype), ...)"),
    ),
)
