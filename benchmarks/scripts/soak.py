"""Mixed and hostile traffic on a server whose depth keeps changing, against plain decoding.

    python benchmarks/scripts/soak.py [--requests N] [MODEL] [any flag of serve]

Requests come in waves that cross the threshold both ways, into a KV pool too small for them, with
chunked prefill and pages of 4. Half the prompts repeat themselves, so their replies are copied.
Each is sent to a plain server too. Exits 1 if an answer differs, a request is lost or KV slots are
still held at the end.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
from collections import Counter
from typing import Any

import psutil

from sgl_eagle.client.http import Client, RequestError
from sgl_eagle.common.console import progress
from sgl_eagle.launch.options import Options, parse_options
from sgl_eagle.launch.private_server import private_server

SMALL_POOL_FLAGS = (
    "--speculative-disable-batch-threshold=4 --page-size=4 --chunked-prefill-size=64 "
    "--max-total-tokens=480 --schedule-conservativeness=0.1 --log-level=warning"
)
WORDS = "the a river city light small runs under over why how list three green code and of".split()  # noqa: SIM905
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["blue", "red"]}, "sure": {"type": "boolean"}},
    "required": ["colour", "sure"],
}
Body = dict[str, Any]
SAMPLINGS: dict[str, Body] = {
    "greedy": {},
    "seeded": {"temperature": 0.8, "top_p": 0.95},
    "hot": {"temperature": 3.0, "top_k": 4},
    "stop": {"stop": ["e ", "ee", "df", ". "]},
    "schema": {"json_schema": json.dumps(SCHEMA)},
    "penalties": {"frequency_penalty": 0.6, "presence_penalty": 0.4, "repetition_penalty": 1.2},
    "logprobs": {},
    "several": {"n": 2, "temperature": 1.0},
    "long": {"max_new_tokens": 150},
    "disconnect": {"max_new_tokens": 200, "ignore_eos": True},
    "abort": {"max_new_tokens": 200, "ignore_eos": True},
    "refused": {},
}


def make_wave(rng: random.Random, first: int) -> list[tuple[str, Body]]:
    if first == 0:
        kinds = ["long"] * 8  # These overflow the KV pool, so some are retracted.
    else:
        kinds = rng.choices(list(SAMPLINGS), k=rng.choice([1, 3, 6, 12, 24]))
    return [make_request(rng, kind, f"soak-{n}") for n, kind in enumerate(kinds, first)]


def make_request(rng: random.Random, kind: str, name: str) -> tuple[str, Body]:
    shared = random.Random(rng.randrange(3)).choices(WORDS, k=rng.choice([0, 8, 24]))
    sampling = {"temperature": 0, "max_new_tokens": rng.randint(1, 32), **SAMPLINGS[kind]}
    own = rng.choices(WORDS, k=rng.randint(1, 6))
    body = {
        "text": " ".join(shared + own * rng.choice([1, 3])),
        "sampling_params": {**sampling, "sampling_seed": rng.randrange(1 << 31)},
        "return_logprob": kind == "logprobs",
    }
    if kind in ("disconnect", "abort"):
        body |= {"stream": True, "rid": name}
    elif kind == "refused":
        del body["text"]
        body |= rng.choice([{"text": ""}, {"input_ids": [5, -1]}, {"input_ids": [1 << 30]}])  # type: ignore[arg-type]
    return kind, body


async def generate(client: Client, body: Body) -> list[Body] | int:
    """The replies, or the status of a refusal."""
    try:
        replies = await client.post("/generate", body)
    except RequestError as error:
        return error.status or 0
    return replies if isinstance(replies, list) else [replies]


async def disconnect_or_abort(client: Client, admin: Client, kind: str, body: Body) -> None:
    with contextlib.suppress(RequestError):  # An abort ends the stream with an error.
        async with contextlib.aclosing(client.stream("/generate", body)) as events:  # type: ignore[type-var]
            await anext(events)
            if kind == "abort":
                await admin.text("/abort_request", {"rid": body["rid"]})
                async for _ in events:
                    pass


def same_reply(ours: Body, plain: Body) -> bool:
    def exact(reply: Body) -> tuple[Any, ...]:
        return reply["output_ids"], reply["text"], reply["meta_info"]["finish_reason"]

    logprobs = [each["meta_info"].get("output_token_logprobs") or [] for each in (ours, plain)]
    return (
        exact(ours) == exact(plain)
        and len(logprobs[0]) == len(logprobs[1])
        and all(abs(a[0] - b[0]) < 1e-3 for a, b in zip(*logprobs, strict=True))
    )


def verdict(kind: str, ours: list[Body] | int, plain: list[Body] | int) -> str:
    if kind == "refused":
        return "refused" if ours == plain == 400 else "lost"
    if isinstance(ours, int) or isinstance(plain, int) or len(ours) != len(plain):
        return "lost"
    return "equal" if all(map(same_reply, ours, plain)) else "different"


async def soak(
    url: str, plain_url: str, options: Options, requests: int, processes: list[psutil.Process]
) -> Body:
    rng, outcomes = random.Random(0), Counter[str]()
    retractions, cached_tokens, memory = 0, 0, []

    async def send(delay: float, kind: str, body: Body) -> list[Body] | int | None:
        await asyncio.sleep(delay)
        return await (
            disconnect_or_abort(client, admin, kind, body)
            if "rid" in body
            else generate(client, body)
        )

    async with (
        Client(url, options.api_key, 600) as client,
        Client(url, options.admin_api_key or options.api_key, 600) as admin,
        Client(plain_url, options.api_key, 600) as plain,
    ):
        with progress("soak", requests, unit="request") as bar:
            while (done := outcomes.total()) < requests:
                wave = make_wave(rng, done)[: requests - done]
                ours = await asyncio.gather(*(send(rng.random() / 4, *each) for each in wave))
                completed = [
                    (*each, got) for each, got in zip(wave, ours, strict=True) if got is not None
                ]
                expected = await asyncio.gather(
                    *(generate(plain, body) for _, body, _ in completed)
                )
                outcomes["broken_off"] += len(wave) - len(completed)
                for (kind, body, got), wanted in zip(completed, expected, strict=True):
                    outcomes[outcome := verdict(kind, got, wanted)] += 1
                    if outcome in ("lost", "different"):
                        print(f"{outcome}: {body}\n  {got}\n  {wanted}", file=sys.stderr)
                    for reply in got if isinstance(got, list) else []:
                        retractions += reply["meta_info"]["num_retractions"]
                        cached_tokens += reply["meta_info"]["cached_tokens"]
                memory.append(sum(process.memory_info().rss for process in processes))
                bar.update(len(wave))
        # An idle scheduler also checks its own pool, and stops if a slot is missing.
        for _ in range(120):
            await asyncio.sleep(0.5)
            (load,) = (await client.get("/v1/loads"))["loads"]
            if not load["num_used_tokens"] + load["num_running_reqs"] + load["num_waiting_reqs"]:
                break
        info = await client.get("/server_info")
    return {
        "version": 1,
        "requests": requests,
        **{
            name: outcomes[name] for name in ("equal", "different", "lost", "refused", "broken_off")
        },
        "kv_slots_held": load["num_used_tokens"],
        "retractions": retractions,
        "cached_tokens": cached_tokens,
        "speculation": info["internal_states"][0]["speculation"],
        "rss_mb_by_quarter": [memory[(len(memory) * n - 1) // 4] // 10**6 for n in range(1, 5)],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=2000)
    arguments, flags = parser.parse_known_args()
    options = parse_options([*flags, *SMALL_POOL_FLAGS.split()])
    with private_server(options) as url:
        processes = psutil.Process().children(recursive=True)
        plain = parse_options([*flags, "--speculation=off", "--log-level=warning"])
        with private_server(plain) as plain_url:
            result = asyncio.run(soak(url, plain_url, options, arguments.requests, processes))
    print(json.dumps(result, indent=2))
    return int(any(result[fault] for fault in ("different", "lost", "kv_slots_held")))


if __name__ == "__main__":
    sys.exit(main())
