"""OpenAI's SDK lists a stream's choices as they first appear, and looks them up by index."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any

Outputs = AsyncGenerator[dict[str, Any], None]


async def start_in_order(outputs: Outputs) -> Outputs:
    """Hold a choice's outputs back only until every choice before it has started."""
    held = defaultdict(list)
    started = 0
    async with contextlib.aclosing(outputs):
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
