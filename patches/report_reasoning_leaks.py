"""Thinking that lands in `content` breaks no request, so it can go unseen for days."""

from sgl_eagle.patching import Append, InsertBefore, Patch, Prepend

CHAT = "srt/entrypoints/openai/serving_chat.py"
RESPONSES = "srt/entrypoints/openai/serving_responses.py"
STREAM = "OpenAIServingChat._generate_stream_content"

PATCH = Patch(
    purpose="Warn once, and count, when thinking reaches `content`",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        *(
            Append(
                file="srt/entrypoints/openai/protocol.py",
                scope=request,
                code="_leak_watches: dict = PrivateAttr(default_factory=dict)",
            )
            for request in ("ChatCompletionRequest", "ResponsesRequest")
        ),
        InsertBefore(
            file=CHAT,
            scope="OpenAIServingChat._build_chat_response",
            anchor="effective_tools = ...",
            code="self._reasoning.watch(request, idx, reasoning_text, text)",
        ),
        Prepend(file=CHAT, scope=STREAM, code="reasoning_text = None"),
        *InsertBefore(
            file=CHAT,
            scope=STREAM,
            anchor="if tool_call_parsing_active is None: ...",
            code="self._reasoning.watch(request, index, reasoning_text, delta)",
        ).before("1", anchor="if self._tool_call_parsing_active(request) and ...: ..."),
        InsertBefore(
            file=RESPONSES,
            scope="OpenAIServingResponses._parse_text_output",
            anchor="tool_choice = ...",
            code="self._reasoning.watch(request, 0, reasoning_content, content)",
        ),
        InsertBefore(
            file=RESPONSES,
            anchor="if reasoning_chunk: ...",
            code="self._reasoning.watch(request, 0, reasoning_chunk, delta)",
        ),
    ),
)
