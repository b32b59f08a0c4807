"""`reasoning`, vLLM's name for the field that SGLang calls `reasoning_content`."""

from typing import Any


def add_reasoning_alias(serialized: dict[str, Any]) -> None:
    if "reasoning_content" in serialized:
        serialized["reasoning"] = serialized["reasoning_content"]


def read_reasoning_alias(message: Any) -> None:
    """Accept either name in a request's message on SGLang 0.5.23, as 1.0.1 does by itself."""
    if message.role == "assistant" and isinstance(message.reasoning, str):
        message.reasoning_content = message.reasoning_content or message.reasoning
