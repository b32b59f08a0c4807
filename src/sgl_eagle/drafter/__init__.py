"""The released path of `python -m sgl_eagle.drafter.builtin`."""
