"""Our hooks are written for SGLang 1.0.1. Give 0.5.23 the few fields that they read."""

from sgl_eagle.patching import Append, InsertAfter, Patch

PATCH = Patch(
    purpose="Add the fields of SGLang 1.0.1 that the other patches use",
    versions="==0.5.23",
    upstream="in 1.0.1",
    edits=(
        Append(
            versions="<1",
            file="srt/speculative/eagle_info.py",
            scope="EagleDraftExtendInput",
            code="kv_only: bool = False",
        ),
        # `kv_only.unsupported_reason` already refuses each cache for which 1.0.1 has False.
        Append(
            versions="<1",
            file="srt/mem_cache/memory_pool.py",
            scope="MLATokenToKVPool",
            code="supports_external_mla_kv_write = True",
        ),
        Append(
            versions="<1",
            file="srt/configs/model_config.py",
            scope="ModelConfig",
            code="token_id_vocab_size = property(lambda self: self.vocab_size)",
        ),
        Append(
            versions="<1",
            file="srt/parser/reasoning_parser.py",
            scope="BaseReasoningFormatDetector",
            code="in_reasoning = property(lambda self: self._in_reasoning)",
        ),
        Append(
            versions="<1",
            file="srt/entrypoints/openai/protocol.py",
            scope="ChatCompletionRequest",
            code="_continuation_prefix: Optional[str] = PrivateAttr(default=None)",
        ),
        InsertAfter(
            versions="<1",
            file="srt/entrypoints/openai/serving_chat.py",
            scope="OpenAIServingChat._handle_last_assistant_message",
            anchor="assistant_prefix = last_content",
            code="request._continuation_prefix = last_content",
        ),
    ),
)
