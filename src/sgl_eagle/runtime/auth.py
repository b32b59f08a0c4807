"""Where the server finds its keys, and where it finds a request's."""

from collections.abc import Mapping, Sequence

from sgl_eagle.common.keys import KEY_FLAGS, environment_key


def with_environment_keys(arguments: Sequence[str]) -> list[str]:
    """The keys go first, so that a flag wins over them. A --config file is put before them."""
    keys = {flag: environment_key(variable) for variable, flag in KEY_FLAGS.items()}
    return [*(f"{flag}={key}" for flag, key in keys.items() if key), *arguments]


def authorization(headers: Mapping[str, str]) -> str | None:
    """The Authorization header, or else Anthropic's x-api-key in that form."""
    value = headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}"
    # SGLang's constant-time comparison raises on other text, which would answer 500.
    return value if value.isascii() else None
