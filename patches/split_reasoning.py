"""SGLang guesses from a request's switches whether its output starts inside a think block, and
splits a stream by other rules than a whole text."""

from sgl_eagle.patching import (
    Append,
    InsertAfter,
    InsertBefore,
    Patch,
    ReplaceExpression,
)

CHAT = "srt/entrypoints/openai/serving_chat.py"
PARSER = "srt/parser/reasoning_parser.py"
RESPONSES = "srt/entrypoints/openai/serving_responses.py"

PATCH = Patch(
    purpose="Split reasoning from where the prompt leaves off, the same streamed and whole",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream reads the prompt for Qwen4 only",
    edits=(
        *(
            Append(
                file="srt/entrypoints/openai/protocol.py",
                scope=request,
                code="_reasoning_phase: Any = PrivateAttr(default=None)",
            )
            for request in ("ChatCompletionRequest", "ResponsesRequest")
        ),
        Append(
            file=CHAT,
            scope="OpenAIServingChat.__init__",
            code="""
                from sgl_eagle.runtime.reasoning.serving import ReasoningHooks

                self._reasoning = ReasoningHooks(self)
            """,
        ),
        *InsertBefore(
            file=CHAT,
            scope="OpenAIServingChat._process_messages",
            anchor="prompt_opens_reasoning = False",
            code="thinking_mode = self._reasoning.read_prompt(request, result, thinking_mode)",
        ).before("1", anchor="result.tool_call_constraint = tool_call_constraint"),
        # GLM's tool-call grammar reads the switch for itself. 0.5.23 builds it before the prompt.
        InsertAfter(
            versions=">=1",
            file=CHAT,
            scope="OpenAIServingChat._process_messages",
            anchor="enable_thinking = ...",
            code="""
                if self.reasoning_parser and request._reasoning_phase is not None:
                    enable_thinking = thinking_mode
            """,
        ),
        InsertAfter(
            file=RESPONSES,
            anchor="processed_messages = self._process_messages(...)",
            code="request._reasoning_phase = chat_request._reasoning_phase",
        ),
        Append(
            file=PARSER,
            scope="ReasoningParser.__init__",
            code="""
                from sgl_eagle.runtime.reasoning.detector import replace_detector
                from sgl_eagle.runtime.reasoning.nonempty import NonemptyContent

                self.detector = replace_detector(model_type.lower(), self.detector, request)
                self._nonempty = NonemptyContent(self.detector, stream_reasoning)
            """,
        ),
        *(
            InsertAfter(
                file=PARSER,
                scope=f"ReasoningParser.{method}",
                anchor="ret = ...",
                code=f"self._nonempty.apply(ret, last={method != 'parse_stream_chunk'})",
            )
            for method in ("parse_non_stream", "parse_stream_chunk", "parse_stream_end")
        ),
        # An aborted stream gives up the text that was held back, as an aborted whole reply does.
        ReplaceExpression(
            file=CHAT,
            scope="OpenAIServingChat._process_reasoning_stream",
            anchor='finish_reason_type != "abort"',
            code='(finish_reason_type != "abort" or request._reasoning_phase is not None)',
        ),
    ),
)
