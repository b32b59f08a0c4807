"""An empty prompt or a token id outside the vocabulary reaches the model and kills the server."""

from sgl_eagle.patching import Patch, Prepend

PATCH = Patch(
    purpose="Answer 400 to an empty prompt or an unknown token id",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        *Prepend(
            file="srt/managers/tokenizer_manager.py",
            scope="TokenizerManager._validate_one_request",
            code="""
                from sgl_eagle.runtime.admission import check_prompt

                check_prompt(obj, input_ids, self.model_config, is_multimodal)
            """,
        ).before(
            "1",
            code="""
                from sgl_eagle.runtime.admission import check_prompt, has_media

                check_prompt(obj, input_ids, self.model_config, has_media(obj))
            """,
        ),
    ),
)
