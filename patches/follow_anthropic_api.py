"""SGLang reports no stop sequence, gives a prefill to the user, and refuses a stream with 200."""

from sgl_eagle.patching import (
    InsertAfter,
    InsertBefore,
    Patch,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
)

SERVING = "srt/entrypoints/anthropic/serving.py"
STREAM = "AnthropicServing._generate_anthropic_stream"

PATCH = Patch(
    purpose="Report stop sequences, continue a prefill and refuse streams as Anthropic's API does",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(file=SERVING, code="from sgl_eagle.runtime.api import messages as messages_api"),
        ReplaceExpression(
            file=SERVING,
            scope="AnthropicServing._handle_non_streaming",
            anchor="self._convert_response(response)",
            code="""messages_api.with_stop_sequence(
                self._convert_response(response), response, anthropic_request
            )""",
        ),
        Prepend(file=SERVING, scope=STREAM, code="matched_stop = None"),
        InsertAfter(
            file=SERVING,
            scope=STREAM,
            anchor="finish_reason = choice.finish_reason",
            code="matched_stop = choice.matched_stop",
        ),
        ReplaceExpression(
            file=SERVING,
            scope=STREAM,
            anchor="AnthropicMessageEndDelta(stop_reason=stop_reason)",
            code="""AnthropicMessageEndDelta(
                **messages_api.stop_fields(stop_reason, matched_stop, anthropic_request)
            )""",
        ),
        InsertBefore(
            file=SERVING,
            scope="AnthropicServing._convert_to_chat_completion_request",
            anchor="return chat_request",
            code="""
                if not native:
                    messages_api.continue_prefill(
                        self.openai_serving_chat, anthropic_request, chat_request
                    )
            """,
        ),
        ReplaceExpression(
            file=SERVING,
            scope="AnthropicServing._handle_streaming",
            anchor="self._generate_anthropic_stream(...)",
            code="""await messages_api.started(
                self._generate_anthropic_stream(
                    adapted_request, processed_request, anthropic_request, raw_request
                )
            )""",
        ),
        InsertBefore(
            file=SERVING,
            scope=STREAM,
            anchor='logger.warning("OpenAI stream raised before first chunk: %s", e)',
            code="""
                if not message_started:
                    raise HTTPException(400, str(e))
            """,
        ),
        # Anthropic's error types, not those of the chat route.
        ReplaceExpression(
            file=SERVING,
            scope="AnthropicServing._convert_openai_error_response",
            anchor="status_code < 500",
            code="status_code < 500 and status_code not in ERROR_TYPE_MAP",
        ),
        # 0 fills the prompt cache.
        ReplaceStatement(
            file="srt/entrypoints/anthropic/protocol.py",
            scope="AnthropicMessagesRequest._validate_max_tokens",
            anchor="if v <= 0: ...",
            code="""
                if v < 0:
                    raise ValueError("max_tokens must be at least 0")
            """,
        ),
    ),
)
