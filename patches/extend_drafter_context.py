"""SGLang does not start if a drafter's config has a shorter context than the target's.

Most published drafters' do. Past that length a drafter can only be accepted less often.
"""

from sgl_eagle.patching import InsertBefore, Patch

PATCH = Patch(
    purpose="Let a drafter follow the target past its own max_position_embeddings",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream needs a variable that lifts the target's limit too",
    edits=(
        InsertBefore(
            file="srt/configs/model_config.py",
            scope="ModelConfig._derive_context_length",
            anchor="if context_length is not None: ...",
            code="""
                if is_draft_model:
                    from sgl_eagle.runtime.speculation.drafting.config import extend_context

                    derived_context_len = extend_context(
                        self.hf_text_config, derived_context_len, context_length
                    )
            """,
        ),
    ),
)
