"""A server's keys. They travel in the environment, as any user can read a process's arguments."""

import os

from sgl_eagle.common.errors import UsageError
from sgl_eagle.common.masking import HIDDEN

API_KEY, ADMIN_API_KEY = "SGL_EAGLE_API_KEY", "SGL_EAGLE_ADMIN_API_KEY"
KEY_FLAGS = {API_KEY: "--api-key", ADMIN_API_KEY: "--admin-api-key"}


def checked_key(key: str | None, source: str) -> str | None:
    """An empty key counts as none. An error names the key's `source`, and never the key."""
    if not key:
        return None
    if not (key.isascii() and key.isprintable()) or key != key.strip():
        raise UsageError(
            f"{source} holds a line break, a space at one end or a character that is not ASCII, "
            "which no client can send in a header. Remove it."
        )
    if key == HIDDEN:
        raise UsageError(f"{source} is {HIDDEN}, which reports print for any key. Give the key.")
    return key


def environment_key(variable: str = API_KEY) -> str | None:
    return checked_key(os.environ.get(variable), variable)
