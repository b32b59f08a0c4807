"""Our reader of forced calls, in the shapes that SGLang's handlers expect."""

from typing import Any

from sglang.srt.entrypoints.openai.protocol import (
    FunctionResponse,
    ToolCall,
    ToolCallProcessingResult,
    ToolChoice,
)
from sglang.srt.function_call.core_types import StreamingParseResult, ToolCallItem

from sgl_eagle.runtime.tools.json_calls import JsonCallReader


def is_forced(tool_choice: Any) -> bool:
    return tool_choice == "required" or isinstance(tool_choice, ToolChoice)


class JsonArrayParser:
    """Stands in for SGLang's, which takes white space for content or for the end of the calls."""

    def __init__(self) -> None:
        self._reader = JsonCallReader()

    @property
    def incomplete_tool_call_indices(self) -> set[int]:
        return {self._reader.calls - 1} if self._reader.in_arguments else set()

    def parse_streaming_segments(self, text: str, _tools: Any) -> list[Any]:
        return [self.read(text, last=False)]

    def finish(self, _tools: Any) -> Any:
        return self.read("", last=True)

    def read(self, text: str, last: bool) -> Any:
        content, pieces = self._reader.feed(text, last)
        calls = [
            ToolCallItem(tool_index=call, name=name, parameters=arguments)
            for call, name, arguments in pieces
        ]
        return StreamingParseResult(normal_text=content, calls=calls)


def read_for_responses(text: str) -> tuple[str, list[Any]]:
    result = JsonArrayParser().read(text, last=True)
    return result.normal_text, result.calls


def read_for_chat(handler: Any, text: str, finish_reason: dict[str, Any], earlier: int) -> Any:
    """`earlier` counts the calls in the conversation so far."""
    parser = JsonArrayParser()
    result = parser.read(text, last=True)
    calls = [
        ToolCall(
            id=handler._process_tool_call_id(call, earlier),
            index=call.tool_index,
            function=FunctionResponse(name=call.name, arguments=call.parameters),
        )
        for call in result.calls
    ]
    if calls and finish_reason["type"] == "stop" and not parser.incomplete_tool_call_indices:
        finish_reason.update(type="tool_calls", matched=None)
    return ToolCallProcessingResult(calls or None, result.normal_text, finish_reason)
