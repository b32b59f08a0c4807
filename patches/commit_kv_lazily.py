"""Zeroing the KV cache at start costs a CPU server seconds, and memory that it may never use."""

from sgl_eagle.patching import Patch, Prepend

PATCH = Patch(
    purpose="On a CPU, let the KV cache take memory only as it fills",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(
            file="srt/mem_cache/memory_pool.py",
            scope="MHATokenToKVPool._create_buffers_normal._zeros",
            code="""
                if self.device == "cpu":
                    from sgl_eagle.runtime.cpu.memory import lazy_zeros

                    return lazy_zeros(shape, self.store_dtype)
            """,
        ),
    ),
)
