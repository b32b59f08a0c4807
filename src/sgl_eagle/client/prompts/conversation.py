"""What every record of a prompt file becomes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in OpenAI's chat form.

    A message's content is a string, or None where the assistant only reasons or calls tools.
    `options` are the request's other fields that shape the prompt, such as `tool_choice`.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        """Its fields of a request to /v1/chat/completions."""
        tools = {"tools": self.tools} if self.tools else {}
        return {"messages": self.messages, **tools, **self.options}

    def identity(self) -> Any:
        """What a digest covers. Stored digests of prompts with only messages cover those bare."""
        return self.body() if self.tools or self.options else self.messages
