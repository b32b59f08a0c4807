"""The folder through which a server passes hidden states to `drafter extract`."""

from pathlib import Path

SPOOL_VARIABLE = "SGL_EAGLE_SPOOL"


def spool_file(folder: Path, request_id: str) -> Path:
    return folder / f"{request_id.encode().hex()}.safetensors"
