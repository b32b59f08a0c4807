"""Ask a server a few short questions, streamed and whole (non-streamed), within one time limit.

The streams go first, because a stream that is cut short still leaves evidence. They also show how
long a whole reply the server can write in the time that is left. A forced tool call and a JSON
schema go last, so that they take no time from the checks that can fail.
"""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sgl_eagle.check.evidence import Attempt, Evidence, Exchange, ServedModel, choose_model
from sgl_eagle.check.features import FEATURES, QUESTION
from sgl_eagle.client.http import Client, RequestError, for_each
from sgl_eagle.client.metrics import SpeculationState, read_metrics, read_speculation
from sgl_eagle.client.models import MODELS, read_models
from sgl_eagle.client.replies import (
    CHAT,
    OUT_OF_TIME,
    SHAPE_ERRORS,
    DraftCounts,
    Reply,
    expecting_openai_format,
    read_calls,
    read_stream,
    read_whole,
)

T = TypeVar("T")

# The last prompt makes a model think even if it skips thinking on easy questions.
PROMPTS = (
    "What is 2 + 3?",
    "What is the capital of France?",
    "Is 91 a prime number? Answer in one sentence.",
)
# Shares of the time limit: for one request that generates nothing, and for the streams.
LOOKUP_SHARE = 0.2
STREAM_SHARE = 0.45
# Strict servers refuse fields that they do not know, so each engine gets only its own.
EXTENSIONS: dict[str | None, dict[str, bool]] = {
    "sglang": {"return_output_ids_in_sglext": True, "return_spec_tokens_details": True},
    "vllm": {"return_token_ids": True},
}


@dataclass(frozen=True)
class ProbeSettings:
    model: str | None = None
    prompts: tuple[str, ...] = PROMPTS
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    max_tokens: int = 2048
    timeout: float = 50  # seconds, for the whole check
    features: bool = False  # whether to try a forced tool call and a JSON schema too


async def probe(url: str, settings: ProbeSettings, api_key: str | None = None) -> Evidence:
    """Raises RequestError if the server cannot hold a chat at all."""
    async with Client(url, api_key) as client:
        return await _Probe(client, settings).run()


class _Probe:
    def __init__(self, client: Client, settings: ProbeSettings) -> None:
        self._client = client
        self._settings = settings
        self._now = asyncio.get_running_loop().time
        self._end = self._now() + settings.timeout
        self._lookup_seconds = LOOKUP_SHARE * settings.timeout

    async def run(self) -> Evidence:
        served = self._served = await self._find_model()
        # Servers refuse a budget that does not fit in the context beside the prompt.
        self._max_tokens = self._settings.max_tokens
        if served.context:
            self._max_tokens = min(self._max_tokens, served.context // 2)
        unhealthy, rendered, parsers, before, earlier = await asyncio.gather(
            self._optional(self._health()),
            self._optional(self._render()),
            self._optional(self._parsers()),
            self._optional(self._counters()),
            self._optional(self._speculation()),  # The prompts may leave no time to ask again.
        )
        exchanges = await self._ask_prompts()
        drafts = functools.reduce(
            DraftCounts.plus, (each.whole.drafts for each in exchanges if each.whole), DraftCounts()
        )
        if before is not None and (after := await self._optional(self._counters())):
            drafts = after.plus(before, -1)
        speculation = await self._optional(self._speculation()) or earlier or SpeculationState()
        attempts = await self._try_features() if self._settings.features else []
        if any(each.error for each in attempts):
            unhealthy = unhealthy or await self._optional(self._health(must_answer=True))
        parser, tool_parser = parsers or (None, None)
        return Evidence(
            self._client.url,
            served,
            exchanges,
            self._max_tokens,
            unhealthy,
            rendered,
            parser,
            drafts,
            speculation,
            tool_parser,
            attempts,
        )

    def _timed_out(self, route: str, what: str, seconds: float) -> RequestError:
        return RequestError(f"{self._client.url}{route} gave no {what} in {seconds:.1f} s")

    async def _find_model(self) -> ServedModel:
        wanted = self._settings.model
        try:
            async with asyncio.timeout(self._lookup_seconds):
                listing = await self._client.get(MODELS)
        except TimeoutError:
            raise self._timed_out(MODELS, "answer", self._lookup_seconds) from None
        except RequestError as error:
            if wanted and error.status == 404:  # Some gateways pass on nothing but chat.
                return ServedModel(wanted)
            raise
        with expecting_openai_format(self._client.url + MODELS, listing):
            return choose_model(read_models(listing), wanted)

    async def _optional(self, lookup: Awaitable[T]) -> T | None:
        """The result of a lookup outside the OpenAI API, or None if the server lacks that route."""
        with contextlib.suppress(RequestError, TimeoutError, *SHAPE_ERRORS):
            async with asyncio.timeout_at(min(self._now() + self._lookup_seconds, self._end)):
                return await lookup
        return None

    async def _health(self, must_answer: bool = False) -> str | None:
        try:
            await self._client.text("/health")
        except RequestError as error:
            if must_answer if error.status is None else error.status >= 500:
                return str(error)
        return None

    async def _render(self) -> str | None:
        chat = self._chat(self._settings.prompts[0])
        if self._served.engine == "llamacpp":  # llama.cpp's /tokenize takes no messages.
            reply = await self._client.post("/apply-template", chat)
        else:
            tokens = (await self._client.post("/tokenize", chat))["tokens"]
            body = {"model": self._served.model, "tokens": tokens, "skip_special_tokens": False}
            reply = await self._client.post("/detokenize", body)
        text = reply.get("text") or reply["prompt"]  # SGLang says "text", and the others "prompt".
        return text if isinstance(text, str) else None

    async def _parsers(self) -> list[str | None] | None:
        """The reasoning parser and the tool parser."""
        if self._served.engine != "sglang":
            return None
        info = await self._client.get("/model_info")
        names = info.get("reasoning_parser"), info.get("tool_call_parser")
        return [None if name in (None, "none") else str(name) for name in names]

    async def _counters(self) -> DraftCounts | None:
        if self._served.engine not in ("vllm", "llamacpp"):
            return None
        return read_metrics(await self._client.text("/metrics"))

    async def _speculation(self) -> SpeculationState | None:
        if self._served.engine != "sglang":
            return None
        return read_speculation(await self._client.get("/server_info"))

    def _chat(self, prompt: str) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._served.model,
            "messages": [{"role": "user", "content": prompt}],
        }
        if self._settings.template_kwargs:
            body["chat_template_kwargs"] = self._settings.template_kwargs
        return body

    def _request(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        sampling = {"temperature": 0, "max_tokens": max_tokens}
        return self._chat(prompt) | sampling | EXTENSIONS.get(self._served.engine, {})

    async def _ask_prompts(self) -> list[Exchange]:
        prompts = list(dict.fromkeys(self._settings.prompts))
        events: dict[str, list[Any]] = {prompt: [] for prompt in prompts}
        complete: set[str] = set()
        streamed: dict[str, Reply] = {}
        whole: dict[str, Reply] = {}
        url = self._client.url + CHAT

        async def stream(prompt: str) -> None:
            body = self._request(prompt, self._max_tokens) | {"stream": True}
            async for event in self._client.stream(CHAT, body):
                events[prompt].append(event)
            complete.add(prompt)

        async def ask(prompt: str) -> None:
            # Nearly every event holds a token or more, so a reply of that length fits the time.
            budget = self._max_tokens
            if prompt not in complete:
                budget = min(budget, max(len(events[prompt]), 1))
            body = await self._client.post(CHAT, self._request(prompt, budget))
            with expecting_openai_format(url, body):
                whole[prompt] = read_whole(body)

        seconds = await self._within_share(STREAM_SHARE, prompts, stream)
        for prompt in prompts:
            with expecting_openai_format(url, events[prompt]):
                streamed[prompt] = read_stream(events[prompt], prompt in complete)
        if all(reply.blank and reply.finish == OUT_OF_TIME for reply in streamed.values()):
            raise self._timed_out(CHAT, "token", seconds)
        seconds = await self._within_share(1, prompts, ask)
        if not whole:
            raise self._timed_out(CHAT, "whole reply", seconds)
        return [Exchange(prompt, streamed[prompt], whole.get(prompt)) for prompt in prompts]

    async def _try_features(self) -> list[Attempt]:
        ways = itertools.product(FEATURES, (True, False))
        return await asyncio.gather(*itertools.starmap(self._attempt, ways))

    async def _attempt(self, feature: str, is_streamed: bool) -> Attempt:
        body = self._request(QUESTION, self._max_tokens)
        body |= FEATURES[feature] | {"stream": is_streamed}
        bodies: list[Any] = []
        complete = False
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._end):
                    if is_streamed:
                        async for event in self._client.stream(CHAT, body):
                            bodies.append(event)
                    else:
                        bodies.append(await self._client.post(CHAT, body))
                    complete = True
            with expecting_openai_format(self._client.url + CHAT, bodies):
                is_whole = complete and not is_streamed
                reply = read_whole(bodies[0]) if is_whole else read_stream(bodies, complete)
                return Attempt(feature, is_streamed, reply, read_calls(bodies, is_streamed))
        except RequestError as error:
            return Attempt(feature, is_streamed, error=error)

    async def _within_share(
        self, share: float, prompts: list[str], work: Callable[[str], Awaitable[None]]
    ) -> float:
        """Work on all prompts at once for a share of the time left, and return that time."""
        seconds = share * max(self._end - self._now(), 0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await for_each(prompts, work, len(prompts))
        return seconds
