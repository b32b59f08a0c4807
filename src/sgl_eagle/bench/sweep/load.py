"""One cell under closed-loop load: each user sends a request as soon as their last one ends."""

import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from sgl_eagle.bench.sweep.counters import cell_drafts
from sgl_eagle.bench.sweep.endpoint import Endpoint
from sgl_eagle.bench.sweep.results import Cell
from sgl_eagle.bench.sweep.schedule import Block
from sgl_eagle.bench.sweep.workload import digest
from sgl_eagle.client.http import Client, RequestError, for_each
from sgl_eagle.client.replies import CHAT
from sgl_eagle.common.masking import HIDDEN

_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class ServerLostError(RequestError):
    """The server did not outlive this cell."""

    def __init__(self, cause: RequestError, cell: Cell) -> None:
        super().__init__(str(cause), cause.status)
        self.cell = cell


@dataclass
class _TimedReply:
    """The times are in seconds since the request was sent."""

    first_token: float = 0
    last_token: float = 0
    tokens: int = 0
    prompt_tokens: int = 0
    output: str | None = None
    histogram: list[int] = field(default_factory=list)
    error: str | None = None


async def _ask(client: Client, body: dict[str, Any]) -> _TimedReply:
    reply = _TimedReply()
    content, reasoning, finish, usage = "", "", None, None
    start = time.perf_counter()
    async for event in client.stream(CHAT, body):
        now = time.perf_counter() - start
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            content += delta.get("content") or ""
            reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
            finish = choice.get("finish_reason") or finish
            # The chunk that names the role carries no token.
            if content or reasoning or finish:
                reply.first_token = reply.first_token or now
                reply.last_token = now
        usage = event.get("usage") or usage
        if details := (event.get("sglext") or {}).get("spec_tokens_details"):
            reply.histogram = details.get("spec_correct_drafts_histogram") or []
    if finish in (None, "abort", "error"):
        raise RequestError(f"the reply did not finish: its finish_reason is {finish}")
    # A chunk holds any number of tokens under speculation, so only the usage can count them.
    if not usage or not usage.get("completion_tokens"):
        raise RequestError("the reply has no usage, so its tokens cannot be counted")
    reply.tokens, reply.prompt_tokens = usage["completion_tokens"], usage.get("prompt_tokens", 0)
    reply.output = digest([reasoning, content, reply.tokens], 8)
    return reply


def _describe(error: Exception, endpoint: Endpoint) -> str:
    """An error as results.json stores it: short, and without the address or the API key."""
    text = str(error).replace(endpoint.url, "")
    return (text.replace(endpoint.api_key, HIDDEN) if endpoint.api_key else text)[:300]


async def measure(
    endpoint: Endpoint, arm: str, block: Block, bodies: list[dict], timeout: float
) -> Cell:
    fields = await endpoint.begin_cell() | _STREAM
    before = await endpoint.counters()
    replies = [_TimedReply() for _ in bodies]
    started = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    async with endpoint.client(timeout) as client:

        async def send(number: int) -> None:
            try:
                replies[number] = await _ask(client, bodies[number] | fields)
            except RequestError as error:
                replies[number].error = _describe(error, endpoint)

        start = time.perf_counter()
        await for_each(range(len(bodies)), send, block.point.concurrency)
        seconds = time.perf_counter() - start
    cell = Cell(
        arm=arm,
        group=block.group,
        **block.point._asdict(),
        repeat=block.repeat,
        started=started,
        seconds=max(round(seconds, 4), 1e-4),
        prompt_tokens=sum(reply.prompt_tokens for reply in replies),
        tokens=[reply.tokens for reply in replies],
        first_token_ms=[round(1000 * reply.first_token, 1) for reply in replies],
        last_token_ms=[round(1000 * reply.last_token, 1) for reply in replies],
        outputs=[reply.output for reply in replies],
        errors=Counter(reply.error for reply in replies if reply.error),
    )
    try:
        after = await endpoint.counters()
    except RequestError as error:
        raise ServerLostError(error, cell) from None
    histograms = [reply.histogram for reply in replies]
    decoded = sum(tokens - 1 for tokens in cell.tokens if tokens)
    cell.drafts = cell_drafts(before, after, histograms, decoded, endpoint.fixed_depth)
    return cell
