"""SGLang takes its key only from a flag, which any user of the machine can read.

And it takes a request's key only as a bearer token, where Anthropic's clients send x-api-key.
"""

from sgl_eagle.patching import Patch, Prepend, ReplaceExpression

AUTH = "srt/utils/auth.py"

PATCH = Patch(
    purpose="Read the server's keys from the environment, and a request's from x-api-key too",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; 1.0.1 reads only the admin key from a variable",
    edits=(
        Prepend(
            file="srt/server_args.py",
            scope="prepare_server_args",
            code="""
                from sgl_eagle.runtime.auth import with_environment_keys

                argv = with_environment_keys(argv)
            """,
        ),
        Prepend(file=AUTH, code="from sgl_eagle.runtime.auth import authorization"),
        *ReplaceExpression(
            file=AUTH,
            scope="add_api_key_middleware",
            anchor='Headers(scope=scope).get("Authorization")',
            code="authorization(Headers(scope=scope))",
        ).before(
            "1",
            anchor='request.headers.get("Authorization")',
            code="authorization(request.headers)",
        ),
    ),
)
