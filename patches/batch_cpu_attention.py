"""SGLang's `torch_native` attention loops over requests and can neither draft nor verify.

Ours takes over the name on a CPU, because SGLang already avoids Triton under it.
"""

from sgl_eagle.patching import Append, InsertBefore, Patch, Prepend

DRAFT_BACKENDS = "srt/speculative/draft_utils.py"

PATCH = Patch(
    purpose="Batched CPU attention for prefill, decode, draft and verify",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(
            file="srt/layers/attention/attention_registry.py",
            scope="create_torch_native_backend",
            code="""
                if runner.device == "cpu":
                    from sgl_eagle.runtime.cpu.attention import CpuAttention

                    return CpuAttention(runner)
            """,
        ),
        InsertBefore(
            file=DRAFT_BACKENDS,
            scope="DraftBackendFactory.create_decode_backend",
            anchor="return self._create_backend(...)",
            code="""
                if self.draft_model_runner.device == "cpu":
                    from sgl_eagle.runtime.cpu.attention import draft_steps_backend

                    backend_map["torch_native"] = lambda: draft_steps_backend(self)
            """,
        ),
        InsertBefore(
            file=DRAFT_BACKENDS,
            scope="DraftBackendFactory.create_draft_extend_backend",
            anchor="backend = self._create_backend(...)",
            code="""
                if self.draft_model_runner.device == "cpu":
                    from sgl_eagle.runtime.cpu.attention import draft_extend_backend

                    backend_map["torch_native"] = lambda: draft_extend_backend(self)
            """,
        ),
        # MLA keeps to the absorbed form, whose latent cache is the only one the backend reads.
        Append(
            file="srt/models/deepseek_common/attention_backend_handler.py",
            code='AttentionBackendRegistry.register("torch_native", _dispatch_mla_subtype)',
        ),
    ),
)
