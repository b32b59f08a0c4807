"""Replies on OpenAI's routes."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

Output = dict[str, Any]


async def starting_in_order(outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
    """No choice starts before those of a lower index, as the SDK's accumulator requires."""
    held: dict[int, list[Output]] = defaultdict(list)
    started = 0
    async with aclosing(outputs):
        async for output in outputs:
            index = output.get("index", 0)
            if index < started:
                yield output
                continue
            held[index].append(output)
            while started in held:
                for each in held.pop(started):
                    yield each
                started += 1


def drop_output_logprobs(meta_info: dict[str, Any]) -> None:
    """Asked for no token, SGLang still reports the logprob of one."""
    meta_info.update(output_token_logprobs=[], output_top_logprobs=[])


def failure_code(error: Exception, generated: int) -> str:
    """For a failed Responses stream. Clients retry a `server_error`, which a refusal is not."""
    if generated or not isinstance(error, ValueError):
        return "server_error"
    return "context_length_exceeded" if "maximum context length" in str(error) else "invalid_prompt"
