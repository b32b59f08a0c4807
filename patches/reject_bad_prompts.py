"""An empty prompt or a token id outside the vocabulary reaches the model and kills the server."""

from sgl_eagle.patching import Patch, Prepend

PATCH = Patch(
    purpose="Answer 400 to an empty prompt or an unknown token id",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        # Media placeholders lie outside the vocabulary, and a session's turn may add no token.
        Prepend(
            file="srt/managers/tokenizer_manager.py",
            scope="TokenizerManager._validate_one_request",
            code="""
                if not is_multimodal and not getattr(obj, "input_embeds", None):
                    from sgl_eagle.runtime.admission import check_prompt

                    if input_ids or not getattr(obj, "session_params", None):
                        check_prompt(input_ids, self.model_config.token_id_vocab_size)
            """,
        ),
        Prepend(
            versions="<1",
            file="srt/managers/tokenizer_manager.py",
            scope="TokenizerManager._validate_one_request",
            code="""
                has_media_elsewhere = getattr(obj, "need_wait_for_mm_inputs", False)
                is_multimodal = obj.contains_mm_input() or has_media_elsewhere
            """,
        ),
    ),
)
