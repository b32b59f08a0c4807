"""SGLang does not start if a drafter's config has a shorter context than the target's.

Most published drafters' do. Past that length a drafter can only be accepted less often.
"""

from sgl_eagle.patching import Patch, ReplaceExpression

PATCH = Patch(
    purpose="Let a drafter follow the target past its own max_position_embeddings",
    versions="==1.0.1",
    upstream="not submitted; upstream needs a variable that lifts the target's limit too",
    edits=(
        ReplaceExpression(
            file="srt/configs/model_config.py",
            scope="ModelConfig._derive_context_length",
            anchor="envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.get()",
            code="(is_draft_model or envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.get())",
        ),
    ),
)
