"""SGLang 0.5.23 shows both keys in its log, and in /server_info to a holder of the ordinary one.

All of those pass through the two functions that redact its watermark's secrets.
"""

from sgl_eagle.patching import Patch, Prepend, ReplaceExpression

REDACTION = "srt/sampling/watermarking/core.py"

PATCH = Patch(
    purpose="Keep keys and passwords out of /server_info and the log",
    versions="==0.5.23",
    upstream="in 1.0.1",
    edits=(
        Prepend(
            versions="<1",
            file=REDACTION,
            code="from sgl_eagle.common.masking import hide_secrets, holds_secret",
        ),
        ReplaceExpression(
            versions="<1",
            file=REDACTION,
            scope="redact_watermark_secrets",
            anchor="key in WATERMARK_SECRET_FIELD_NAMES",
            code="key in WATERMARK_SECRET_FIELD_NAMES or holds_secret(key, item)",
        ),
        Prepend(
            versions="<1",
            file=REDACTION,
            scope="redact_watermark_command_line",
            code="argv = hide_secrets(argv)",
        ),
    ),
)
