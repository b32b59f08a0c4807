"""A small asynchronous client for a running server: ours, stock SGLang or vLLM."""

import asyncio
import contextlib
import json
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
import tenacity
from aiohttp.http import HttpProcessingError

from sgl_eagle.common.errors import SglEagleError, UsageError

T = TypeVar("T")

FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0  # seconds between attempts


class RequestError(SglEagleError):
    """`status` is the HTTP status of the answer, or None if there was none."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def retryable(self) -> bool:
        """Whether the request could succeed later. Status 200 means a broken or aborted reply."""
        return self.status is None or self.status in (200, 408, 409, 425, 429) or self.status >= 500


def server_root(url: str) -> str:
    """The server's address as people write it, with or without the scheme and a final /v1."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"{url} is not a server's address, such as http://127.0.0.1:30000")
    if "@" in parts.netloc:
        raise UsageError("the address holds a password, which reports would show. Use --api-key.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


class Client:
    """An async context manager. `timeout` bounds each whole request, in seconds."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float | None = None) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UsageError("the API key holds a line break or a character that is not ASCII")
        self.url = url
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            # Callers bound their own concurrency. A kept connection can be closed by the server
            # just as it is reused, and a new one costs nothing beside a generation.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=30),
            read_bufsize=1 << 22,  # The buffer bounds the length of one streamed event.
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def _request(self, route: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.url + route
        try:
            method = "GET" if body is None else "POST"
            async with self._session.request(method, url, json=body) as response:
                if response.status != 200:
                    detail = " ".join((await response.text(errors="replace")).split())[:500]
                    message = f"{url} answered {response.status}: {detail or response.reason}"
                    wait = response.headers.get("Retry-After", "")
                    seconds = float(wait) if wait.isdecimal() else 0
                    raise RequestError(message, response.status, seconds)
                yield response
        except (aiohttp.ClientError, HttpProcessingError) as error:
            cause = " ".join(str(error).split())[:500]
            raise RequestError(f"the request to {url} failed: {cause}") from None
        except TimeoutError:
            raise RequestError(f"{url} gave no whole answer in {self._timeout:g} s") from None

    def _parse(self, route: str, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            message = f"{self.url}{route} answered with something other than JSON: {text[:100]!r}"
            raise RequestError(message, 200) from None

    async def text(self, route: str, body: dict[str, Any] | None = None) -> str:
        """A GET, or a POST if there is a body."""
        async with self._request(route, body) as response:
            return await response.text(errors="replace")

    async def get(self, route: str) -> Any:
        return self._parse(route, await self.text(route))

    async def post(self, route: str, body: dict[str, Any]) -> Any:
        return self._parse(route, await self.text(route, body))

    async def stream(self, route: str, body: dict[str, Any]) -> AsyncIterator[Any]:
        """The server-sent events of a POST. A stream that reports an error or is cut off raises."""
        # The sweep times every event, often on the server's own cores. httpx-sse and openai take
        # about 1.7 times this loop's CPU per event, and aiohttp-sse-client2 resends on disconnect.
        async with self._request(route, body) as response:
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                data = line[5:].decode(errors="replace").strip()
                if data == "[DONE]":
                    return
                event = self._parse(route, data)
                if isinstance(event, dict) and event.get("error"):
                    raise RequestError(f"{self.url}{route} streamed an error: {data[:500]}", 200)
                yield event
        raise RequestError(f"the stream from {self.url}{route} ended without [DONE]", 200)


async def retrying(
    request: Callable[[], Awaitable[T]], retries: int, on_retry: Callable[[RequestError], None]
) -> T:
    """Retry a request after retryable errors, with exponential backoff or its Retry-After."""
    backoff = tenacity.wait_exponential(FIRST_WAIT, LONGEST_WAIT)

    def wait(state: Any) -> float:
        retry_after = min(state.outcome.exception().retry_after, LONGEST_WAIT)
        # The jitter keeps requests that failed together from returning together.
        return max(backoff(state), retry_after) * random.uniform(1, 1.25)

    def announce(state: Any) -> None:
        on_retry(state.outcome.exception())

    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, RequestError) and e.retryable),
        stop=tenacity.stop_after_attempt(1 + retries),
        wait=wait,
        before_sleep=announce,
        reraise=True,
    )
    async def attempt() -> T:  # tenacity awaits only an `async def`, and `request` may be a lambda.
        return await request()

    return await attempt()


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], workers: int) -> None:
    """Do `work` on every item, `workers` at a time. The first failure stops the rest."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(workers):
                tasks.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
