"""SGLang keeps a round's drafts free at the context's end, and so refuses what plain serving takes.

In 1.0.1 the token table and the attention backends hold two rounds beyond the context. In 0.5.23
they do not.
"""

from sgl_eagle.patching import Patch, Prepend

PATCH = Patch(
    purpose="Give a speculating server the whole context",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(
            file="srt/managers/utils.py",
            scope="compute_num_reserved_tokens",
            code="""
                from sgl_eagle.runtime.speculation.settings import uses_our_worker

                if uses_our_worker(get_spec()):
                    return 0
            """,
        ),
    ),
)
