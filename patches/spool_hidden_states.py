"""Let `drafter extract` take hidden states as tensors.

SGLang returns them as JSON lists, without the final state and only for a prompt's last chunk.
"""

from sgl_eagle.patching import InsertAfter, Patch

PATCH = Patch(
    purpose="Write a prompt's hidden states to a folder, for drafter extract",
    versions="==1.0.1",
    upstream="specific to sgl-eagle",
    edits=(
        InsertAfter(
            file="srt/managers/scheduler_components/batch_result_processor.py",
            anchor="hidden_state_offset += extend_input_len",
            code="""
                from sgl_eagle.drafter.spool import spool_prefill

                if spool_prefill(req, logits_output, slice(start, hidden_state_offset), store):
                    return hidden_state_offset
            """,
        ),
    ),
)
