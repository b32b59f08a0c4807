"""A small asynchronous client for a running server."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar

import aiohttp

from sgl_eagle.errors import SglEagleError

T = TypeVar("T")


class Client:
    """An async context manager."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            # Callers bound their own concurrency. A kept connection can be closed by the server
            # just as it is reused, and a new one costs nothing beside a generation.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def post(self, route: str, body: dict[str, Any]) -> Any:
        try:
            async with self._session.post(self._url + route, json=body) as response:
                if response.status != 200:
                    detail = (await response.text())[:500]
                    raise SglEagleError(f"{self._url}{route} answered {response.status}: {detail}")
                return await response.json()
        except aiohttp.ClientError as error:
            raise SglEagleError(f"the request to {self._url}{route} failed: {error}") from None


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
