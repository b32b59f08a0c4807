"""Anthropic's `/v1/messages`, which SGLang serves by way of a chat completion."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any


def stop_fields(stop_reason: str, matched: str | int | None, request: Any) -> dict[str, Any]:
    """`matched` may also be an end token, or a stop string of the chat template's."""
    if stop_reason == "end_turn" and matched in (request.stop_sequences or ()):
        return {"stop_reason": "stop_sequence", "stop_sequence": matched}
    return {"stop_reason": stop_reason}


def with_stop_sequence(message: Any, completion: Any, request: Any) -> Any:
    matched = completion.choices[0].matched_stop
    return message.model_copy(update=stop_fields(message.stop_reason, matched, request))


def continue_prefill(chat_serving: Any, request: Any, chat_request: Any) -> None:
    """A last assistant message of plain text is the start of the answer."""
    if not request.messages or request.messages[-1].role != "assistant":
        return
    prefill = request.messages[-1].content
    if not isinstance(prefill, str):
        if any(block.type != "text" for block in prefill):
            return
        prefill = "".join(block.text for block in prefill)
    chat_request.messages[-1].content = prefill
    chat_request.continue_final_message = True
    if prefill:
        try:  # Or the prompt would open a think block, and the prefill would lie within it.
            chat_serving.apply_reasoning_enabled(chat_request, False)
        except ValueError as error:
            raise ValueError(
                "This model always thinks before it answers, so its answer cannot be prefilled. "
                "End `messages` with a user message."
            ) from error


async def started(events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Wait for the first event, so that a refusal comes before the status is sent."""
    first = await anext(events)

    async def all_events() -> AsyncGenerator[str, None]:
        async with aclosing(events):
            yield first
            async for event in events:
                yield event

    return all_events()
