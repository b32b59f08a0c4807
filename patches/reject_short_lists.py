"""`/generate` fails with status 500 on a per-prompt list that has too few values."""

from sgl_eagle.patching import InsertAfter, Patch

PATCH = Patch(
    purpose="Answer 400 to a batch whose lists of settings do not cover its prompts",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file="srt/managers/io_struct.py",
            scope="GenerateReqInput.normalize_batch_and_arguments",
            anchor="self._determine_batch_size()",
            code="""
                from sgl_eagle.runtime.api.fields import check_per_prompt_lists

                check_per_prompt_lists(self)
            """,
        ),
    ),
)
