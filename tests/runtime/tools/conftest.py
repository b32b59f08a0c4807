from support.patched import sglang

__all__ = ["sglang"]
