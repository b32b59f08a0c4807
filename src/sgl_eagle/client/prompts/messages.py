"""The turns of any form, as OpenAI chat messages.

A turn is a message of OpenAI, Anthropic, ShareGPT or LLaMA-Factory, or a Responses API item.
"""

import json
import re
from typing import Any

from sgl_eagle.client.prompts.values import checked_text, decoded, filled, refuse_media, unexpected

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "model"], "assistant"),
    **dict.fromkeys(["function_call", "reasoning"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_call_output"], "tool"),
}
_TEXT_PARTS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text")
_ENCRYPTED = "encrypted reasoning, which only its own provider can read"
# LLaMA-Factory lets a function call follow a think block, and stand in tags.
_CALL = re.compile(
    r"\s*(?:<think>(.*?)</think>)?\s*(?:<tool_call>)?(.*?)(?:</tool_call>\s*)?", re.S
)


def _speaker(turn: dict[str, Any]) -> str:
    """A turn's role as its form spells it, or the type of a Responses item that has none."""
    return str(turn.get("role") or turn.get("from") or turn.get("type")).strip().lower()


def role_of(turn: dict[str, Any]) -> str | None:
    speaker = _speaker(turn)
    # The Responses API names whatever a hosted tool did `..._call`.
    return _ROLES.get(speaker, "assistant" if speaker.endswith("_call") else None)


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return checked_text(part)
    if part.get("type") not in (*_TEXT_PARTS, "refusal"):
        raise ValueError(f"a message has a part of type {part['type']!r:.40}, which is not text")
    return checked_text(part.get("text", part.get("refusal")))


def joined_text(content: Any) -> str:
    """A string, or a list of text parts with a line break between them."""
    return "\n".join(map(_part_text, content if isinstance(content, list) else [content]))


def _blocks(content: Any, *types: str) -> tuple[list[dict[str, Any]], Any]:
    """Anthropic's blocks of these types, and the rest of the content."""
    if not isinstance(content, list):
        return [], content
    taken: list[dict[str, Any]] = []
    rest: list[Any] = []
    for part in content:
        (taken if isinstance(part, dict) and part.get("type") in types else rest).append(part)
    return taken, rest


class Transcript:
    """Builds `messages` turn by turn. What a chat message has no place for joins `left_out`."""

    def __init__(self, left_out: set[str]) -> None:
        self.messages: list[dict[str, Any]] = []
        self._left_out = left_out
        self._calls = 0
        self._unanswered: list[str] = []

    def add(self, turn: dict[str, Any]) -> None:
        speaker, turn = _speaker(turn), {k: v for k, v in turn.items() if v is not None}
        if speaker not in _ROLES:
            raise unexpected("a message from the system, user, assistant or a tool", speaker)
        refuse_media(turn)
        role, content = _ROLES[speaker], turn.get("content", turn.get("value"))
        if speaker == "reasoning":
            if turn.get("encrypted_content") and not content:
                self._left_out.add(_ENCRYPTED)
            self._continue_reply(None, joined_text(content or turn.get("summary", [])), [])
        elif speaker == "function_call":
            self._add_function_call(turn, content)
        elif role == "assistant":
            self._add_reply(turn, content)
        elif role == "tool":
            self._add_result(
                turn.get("tool_call_id", turn.get("call_id")), turn.get("output", content)
            )
        else:
            self._add_input(role, content)
        if speaker != "function_call" and self.messages:
            self.messages[-1] |= filled({key: turn.get(key) for key in ("name", "tools")})

    def _add_input(self, role: str, content: Any) -> None:
        results, content = _blocks(content, "tool_result")
        for result in results:
            if result.get("is_error"):
                self._left_out.add("the is_error mark of a tool's result, though not its text")
            self._add_result(result.get("tool_use_id"), result.get("content"))
        if content or not results:
            self.messages.append({"role": role, "content": joined_text(content)})

    def _add_result(self, call_id: Any, content: Any) -> None:
        """A result with no id answers the earliest call that has none yet."""
        call_id = call_id or next(iter(self._unanswered), None)
        self._unanswered = [each for each in self._unanswered if each != call_id]
        parts = content if isinstance(content, list) else []
        if isinstance(content, str | None) or any(
            isinstance(p, dict) and "type" in p for p in parts
        ):
            text = joined_text(content or "")
        else:  # Data sets keep what the function returned, which need not be a string.
            text = json.dumps(content, ensure_ascii=False)
        self.messages.append({"role": "tool", **filled({"tool_call_id": call_id}), "content": text})

    def _tool_call(self, call: Any) -> dict[str, Any]:
        call = decoded(call, dict, "a tool call")
        function = decoded(call.get("function") or call, dict, "a tool call")
        if not isinstance(function.get("name"), str):
            raise unexpected("a call of a function by its name", call)
        arguments = function.get("arguments", function.get("input")) or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        self._calls += 1
        # Mistral's templates take only ids of nine letters and digits.
        call_id = call.get("call_id") or call.get("id") or f"call{self._calls:05}"
        function = {"name": function["name"], "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def _add_function_call(self, turn: dict[str, Any], content: Any) -> None:
        thought, calls = "", turn if content is None else content
        if isinstance(content, str) and (match := _CALL.fullmatch(content)):
            thought, calls = (match[1] or "").strip(), decoded(match[2], object, "a tool call")
        self._continue_reply(None, thought, calls if isinstance(calls, list) else [calls])

    def _add_reply(self, turn: dict[str, Any], content: Any) -> None:
        thinking, content = _blocks(content, "thinking", "redacted_thinking")
        calls, content = _blocks(content, "tool_use")
        calls += decoded(turn.get("tool_calls") or [], list, "a list of tool calls")
        calls += [turn["function_call"]] if turn.get("function_call") else []
        if any(block["type"] == "redacted_thinking" for block in thinking):
            self._left_out.add(_ENCRYPTED)
        thought = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
        thought = joined_text(thought or [b["thinking"] for b in thinking if b.get("thinking")])
        content = content or turn.get("refusal", content)
        wordless = content in (None, []) and (calls or thought or thinking)
        last = self.messages[-1] if self.messages else {}
        # The Responses API gives a reply's reasoning as an item before it.
        if last.get("content", "") is not None or "tool_calls" in last:
            self._start_reply()
        self._continue_reply(None if wordless else joined_text(content), thought, calls)

    def _start_reply(self) -> None:
        self.messages.append({"role": "assistant", "content": None})
        self._unanswered = []

    def _continue_reply(self, text: str | None, thought: str, calls: list[Any]) -> None:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._start_reply()
        reply = self.messages[-1]
        if text is not None:
            reply["content"] = text
        if thought:
            earlier = reply.get("reasoning_content")
            reply["reasoning_content"] = f"{earlier}\n{thought}" if earlier else thought
        for call in map(self._tool_call, calls):
            reply.setdefault("tool_calls", []).append(call)
            self._unanswered.append(call["id"])
