"""Keys and passwords, kept out of what is printed or stored."""

import re
from collections.abc import Sequence

HIDDEN = "HIDDEN"

_SECRET = re.compile(r"key$|token$|secret|password|credential|headers?$|extra-config$", re.I)
# The flags whose values SGLang keeps out of its own log.
_SECRET_FLAGS = (
    "--api-key",
    "--admin-api-key",
    "--ssl-keyfile-password",
    "--hicache-storage-backend-extra-config",
    "--unified-cache-external-linker-config",
    "--watermark-config",
)
# Flags that hold no secret, although each is a prefix of a secret flag's name.
_OTHER_FLAGS = ("--ssl-keyfile", "--hicache-storage-backend")
_SECRET_FIELDS = frozenset(flag[2:].replace("-", "_") for flag in _SECRET_FLAGS)


def holds_secret(field: object, value: object) -> bool:
    """For a field of SGLang's arguments. One that is unset may show that it is."""
    return field in _SECRET_FIELDS and value is not None


def _is_secret(name: str) -> bool:
    if not name.startswith("--") or name in _OTHER_FLAGS:
        return False
    # SGLang takes any unambiguous prefix of a flag's name.
    shortened = len(name) > 3 and any(flag.startswith(name) for flag in _SECRET_FLAGS)
    return shortened or bool(_SECRET.search(name))


def hide_in_addresses(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s]+@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^?\s]+\?)\S+", rf"\g<1>{HIDDEN}", text)


def without_secrets(flags: Sequence[str]) -> list[str]:
    """The flags that are safe to store, and that still run."""
    groups: list[list[str]] = []
    for word in flags:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    return [word for group in groups if hide_secrets(group) == group for word in group]


def hide_secrets(flags: Sequence[str]) -> list[str]:
    hidden = []
    secret_follows = False
    for word in flags:
        name, equals, _ = word.partition("=")
        secret = _is_secret(name)
        if secret and equals:
            word = f"{name}={HIDDEN}"
        elif secret_follows and not word.startswith("--"):
            word = HIDDEN
        secret_follows = secret and not equals
        hidden.append(hide_in_addresses(word))
    return hidden
