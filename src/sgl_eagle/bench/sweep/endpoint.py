"""A running server, and what SGLang, vLLM and llama.cpp each offer beside the OpenAI routes."""

import contextlib
import re
import uuid
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from sgl_eagle.client.http import Client, RequestError
from sgl_eagle.client.metrics import prometheus_counters, sglang_counters
from sgl_eagle.client.models import MODELS, read_models
from sgl_eagle.client.replies import SHAPE_ERRORS
from sgl_eagle.common.errors import SglEagleError

# What a report needs of /server_info. Its other fields hold paths and keys, so they are not stored.
_SGLANG_FACTS = (
    "version",
    "device",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "attention_backend",
    "tp_size",
    "dp_size",
    "eagle_worker",
    "speculative_algorithm",
    "speculative_num_steps",
    "speculative_eagle_topk",
    "speculative_adaptive",
    "speculative_disable_batch_threshold",
)
# The hub's cache names a model's folder after its commit. By fact, the field that holds the folder.
COMMIT_FACTS = {"model_commit": "model_path", "drafter_commit": "speculative_draft_model_path"}
_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})/?$")
# The second gives cached tokens on a server that runs without --enable-cache-report.
_SGLANG_DETAILS = {"return_spec_tokens_details": True, "return_cached_tokens_details": True}
_CONTROL_SECONDS = 90


async def _erase_slots(client: Client, slots: int) -> None:
    for slot in range(slots):
        await client.text(f"/slots/{slot}?action=erase", {})


async def _erasing_empties_cache(client: Client, slots: int) -> bool:
    """llama.cpp may refuse to erase, or restore a prompt from a second cache that has no flush."""

    async def cached_tokens(word: str) -> int:
        reply = await client.post("/completion", {"prompt": f"{word} " * 32, "n_predict": 1})
        return reply["timings"]["cache_n"]

    try:
        await _erase_slots(client, slots)
        await cached_tokens("one")
        await cached_tokens("two")  # This request moves the first prompt to the second cache.
        await _erase_slots(client, slots)
        return await cached_tokens("one") == 0
    except (RequestError, KeyError, TypeError):
        return False


async def _llamacpp_facts(client: Client) -> dict[str, Any]:
    props = {}
    with contextlib.suppress(RequestError):
        props = await client.get("/props")
    slots = props.get("total_slots")
    flushes = slots and await _erasing_empties_cache(client, slots)
    return {
        "version": props.get("build_info"),
        "request_limit": slots,
        "prompt_cache": "flushed" if flushes else "off",
    }


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None
    facts: dict[str, Any]
    # The tokens that a prompt and its reply may have together, if the server tells.
    context_length: int | None = None

    @classmethod
    async def connect(cls, url: str, api_key: str | None, model: str | None = None) -> Self:
        async with Client(url, api_key, _CONTROL_SECONDS) as client:
            listing = await client.get(MODELS)
            try:
                cards = read_models(listing)
            except SHAPE_ERRORS:
                raise SglEagleError(f"{url}{MODELS} lists no model") from None
            model = model or next(iter(cards))
            if model not in cards:
                raise SglEagleError(f"{url} serves {', '.join(cards)}, not {model}")
            facts = {"engine": cards[model].owner, "model": model}
            limits = [cards[model].context_length]
            if facts["engine"] == "sglang":
                info = await client.get("/server_info")
                limits.append(info.get("max_req_input_len"))  # The KV cache may be smaller.
                # An adaptive server reports its current depth, which is no fixed fact.
                moving = ["speculative_num_steps"] if info.get("speculative_adaptive") else []
                facts |= {name: info.get(name) for name in _SGLANG_FACTS if name not in moving}
                for name, field in COMMIT_FACTS.items():
                    if snapshot := _SNAPSHOT.search(info.get(field) or ""):
                        facts[name] = snapshot[1]
                limit = "effective_max_running_requests_per_dp"
                states = info.get("internal_states", [])
                facts["request_limit"] = sum(state.get(limit) or 0 for state in states) or None
            elif facts["engine"] == "vllm":
                with contextlib.suppress(RequestError):
                    facts["version"] = (await client.get("/version")).get("version")
            elif facts["engine"] == "llamacpp":
                facts |= await _llamacpp_facts(client)
        known = {name: value for name, value in facts.items() if value is not None}
        return cls(url, api_key, known, min(filter(None, limits), default=None))

    @property
    def engine(self) -> str | None:
        return self.facts.get("engine")

    @property
    def fixed_depth(self) -> int | None:
        return self.facts.get("speculative_num_steps")

    @property
    def silently_greedy(self) -> bool:
        """SGLang's own worker ignores the temperature on a CPU."""
        facts = self.facts
        ours = facts.get("eagle_worker") == "sgl-eagle"
        return facts.get("device") == "cpu" and "speculative_algorithm" in facts and not ours

    def client(self, timeout: float = _CONTROL_SECONDS) -> Client:
        return Client(self.url, self.api_key, timeout)

    async def begin_cell(self) -> dict[str, Any]:
        """Empty the prefix cache. Returns the fields that the cell's requests add to their body."""
        fields = {"model": self.facts["model"]}
        if self.engine == "sglang":
            async with self.client() as client:
                try:
                    await client.text("/flush_cache?timeout=60", {})
                    return fields | _SGLANG_DETAILS
                except RequestError as error:
                    if error.status not in (401, 403):  # A flush can need the admin API key.
                        raise
            fields |= _SGLANG_DETAILS
        # vLLM flushes only in its development mode. A new salt hides what is cached just as well.
        if self.engine in ("sglang", "vllm"):
            fields["cache_salt"] = uuid.uuid4().hex
        elif self.facts.get("prompt_cache") == "flushed":
            async with self.client() as client:
                await _erase_slots(client, self.facts["request_limit"])
        elif self.engine == "llamacpp":
            fields["cache_prompt"] = False
        return fields

    async def counters(self) -> Counter:
        """The server's running totals of speculation. Raises if the server is gone."""
        async with self.client() as client:
            if self.engine == "sglang":
                return sglang_counters(await client.get("/server_info"))
            if self.engine in ("vllm", "llamacpp"):
                await client.text("/health")
                with contextlib.suppress(RequestError):
                    return prometheus_counters(await client.text("/metrics"))
            await client.get(MODELS)
        return Counter()

    async def prompt_length(self, body: dict[str, Any]) -> int | None:
        """The tokens of a chat request under the server's template. None if it does not tell."""
        async with self.client() as client:
            try:
                if self.engine == "llamacpp":
                    text = (await client.post("/apply-template", body))["prompt"]
                    return len((await client.post("/tokenize", {"content": text}))["tokens"])
                reply = await client.post("/tokenize", body | {"model": self.facts["model"]})
                return int(reply["count"])
            except (RequestError, *SHAPE_ERRORS):
                return None

    async def characters_per_token(self, text: str) -> float:
        async with self.client() as client:
            try:
                if self.engine == "llamacpp":
                    reply = await client.post("/tokenize", {"content": text})
                    return round(len(text) / len(reply["tokens"]), 3)
                reply = await client.post(
                    "/tokenize", {"model": self.facts["model"], "prompt": text}
                )
                return round(len(text) / reply["count"], 3)
            except (RequestError, KeyError, TypeError, ZeroDivisionError):
                return 4.0  # A guess will do: the report gives the prompts' real lengths.
