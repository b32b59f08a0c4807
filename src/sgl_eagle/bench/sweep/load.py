"""One cell under load. Each user sends a request when their last one has ended and it is due."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from sgl_eagle.bench.sweep.counters import cell_drafts
from sgl_eagle.bench.sweep.endpoint import Endpoint
from sgl_eagle.bench.sweep.results import Cell
from sgl_eagle.bench.sweep.schedule import Block
from sgl_eagle.bench.sweep.sessions import Session
from sgl_eagle.bench.sweep.workload import digest
from sgl_eagle.client.http import Client, RequestError, for_each
from sgl_eagle.client.replies import (
    CHAT,
    expecting_openai_format,
    read_cached_tokens,
    read_tool_calls,
)
from sgl_eagle.common.masking import HIDDEN

_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class ServerLostError(RequestError):
    """The server did not outlive this cell."""

    def __init__(self, cause: RequestError, cell: Cell) -> None:
        super().__init__(str(cause), cause.status)
        self.cell = cell


@dataclass
class _TimedReply:
    """The times are in seconds since the request was due."""

    first_token: float = 0
    last_token: float = 0
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    rounds: int | None = None
    output: str | None = None
    histogram: list[int] = field(default_factory=list)
    error: str | None = None


async def _ask(client: Client, body: dict[str, Any], due: float) -> _TimedReply:
    reply = _TimedReply()
    content, reasoning, finish, usage, accepted = "", "", None, None, None
    calls: list[Any] = []
    async for event in client.stream(CHAT, body):
        now = time.perf_counter() - due
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            content += delta.get("content") or ""
            reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
            calls += delta.get("tool_calls") or []
            finish = choice.get("finish_reason") or finish
            # The chunk that names the role carries no token.
            if content or reasoning or calls or finish:
                reply.first_token = reply.first_token or now
                reply.last_token = now
        usage = event.get("usage") or usage
        if (cached := read_cached_tokens(event)) is not None:
            reply.cached_tokens = cached
        if details := (event.get("sglext") or {}).get("spec_tokens_details"):
            reply.histogram = details.get("spec_correct_drafts_histogram") or []
        accepted = (event.get("timings") or {}).get("draft_n_accepted", accepted)  # llama.cpp
    if finish in (None, "abort", "error"):
        raise RequestError(f"the reply did not finish: its finish_reason is {finish}")
    # A chunk holds any number of tokens under speculation, so only the usage can count them.
    if not usage or not usage.get("completion_tokens"):
        raise RequestError("the reply has no usage, so its tokens cannot be counted")
    reply.tokens, reply.prompt_tokens = usage["completion_tokens"], usage.get("prompt_tokens", 0)
    if reply.histogram:
        reply.rounds = sum(reply.histogram)
    elif accepted is not None:
        reply.rounds = max(1, reply.tokens - 1 - accepted)
    # Without tool calls, this is the digest that stored cells hold.
    with expecting_openai_format(client.url, calls):
        reply.output = digest([reasoning, content, reply.tokens, *read_tool_calls(calls)], 8)
    return reply


def _describe(error: Exception, endpoint: Endpoint) -> str:
    """An error as results.json stores it: short, and without the address or the API key."""
    text = str(error).replace(endpoint.url, "")
    return (text.replace(endpoint.api_key, HIDDEN) if endpoint.api_key else text)[:300]


async def _play(
    endpoint: Endpoint, sessions: Sequence[Session], fields: dict, users: int, timeout: float
) -> tuple[list[_TimedReply], float, int]:
    """The replies in the sessions' order, the seconds that all took, and how many were queued."""
    replies: list[list[_TimedReply]] = [[] for _ in sessions]
    queued = 0
    async with endpoint.client(timeout) as client:

        async def play(number: int) -> None:
            nonlocal queued
            session = sessions[number]
            for turn, body in enumerate(session.bodies):
                due = now = time.perf_counter()
                if session.arrivals:
                    # Counting from the send would hide the wait that a slow server causes.
                    due = start + session.arrivals[turn]
                    queued += due < now and (turn > 0 or number >= users)
                    await asyncio.sleep(due - now)
                try:
                    reply = await _ask(client, body | fields, due)
                except RequestError as error:
                    place = f"{session.name}, turn {turn + 1}: " if session.name else ""
                    reply = _TimedReply(error=place + _describe(error, endpoint))
                replies[number].append(reply)

        start = time.perf_counter()
        await for_each(range(len(sessions)), play, users)
        seconds = time.perf_counter() - start
    return [reply for each in replies for reply in each], seconds, queued


async def measure(
    endpoint: Endpoint, arm: str, block: Block, sessions: Sequence[Session], timeout: float
) -> Cell:
    fields = await endpoint.begin_cell() | _STREAM
    before = await endpoint.counters()
    started = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    users = block.point.concurrency
    replies, seconds, queued = await _play(endpoint, sessions, fields, users, timeout)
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
        queued=queued,
    )
    if any(session.name for session in sessions):
        cell.prompt_lengths = [reply.prompt_tokens for reply in replies]
        cell.cached_tokens = [reply.cached_tokens for reply in replies]
        cell.rounds = [reply.rounds for reply in replies]
    try:
        after = await endpoint.counters()
    except RequestError as error:
        raise ServerLostError(error, cell) from None
    histograms = [reply.histogram for reply in replies]
    decoded = sum(tokens - 1 for tokens in cell.tokens if tokens)
    cell.drafts = cell_drafts(before, after, histograms, decoded, endpoint.fixed_depth)
    return cell
