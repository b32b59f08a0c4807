"""A cell's measurements, against a stand-in server whose replies are scripted."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sgl_eagle.bench.sweep.endpoint import Endpoint
from sgl_eagle.bench.sweep.load import measure
from sgl_eagle.bench.sweep.results import Point
from sgl_eagle.bench.sweep.schedule import Block
from sgl_eagle.bench.sweep.sessions import Session
from sgl_eagle.bench.sweep.workload import digest

USAGE = {"completion_tokens": 9, "prompt_tokens": 50}
TEXT = {"choices": [{"delta": {"content": "hi"}}]}


async def answer(request):
    """A request's `script` has the events to stream, and the seconds to wait between them."""
    if request.method == "GET":
        return web.json_response({"data": [{"id": "m"}]})
    if (script := (await request.json())["script"]) is None:
        return web.Response(status=400, text="too long")
    response = web.StreamResponse()
    await response.prepare(request)
    for step in script:
        if isinstance(step, float):
            await asyncio.sleep(step)
        else:
            await response.write(f"data: {json.dumps(step)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


def cell_of(sessions, users=1):
    async def run():
        app = web.Application()
        app.router.add_route("*", "/{route:.*}", answer)
        async with TestServer(app) as server:
            endpoint = await Endpoint.connect(f"http://127.0.0.1:{server.port}", None)
            return await measure(endpoint, "a", Block(0, Point(0, 0, users), 0, ()), sessions, 60)

    return asyncio.run(run())


def body(*script, usage=None, **last):
    finish = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    return {"script": [*script, finish, {"usage": USAGE | (usage or {}), **last}]}


def call(arguments, name=None, index=0, call_id=None):
    piece = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
    return {"choices": [{"delta": {"tool_calls": [piece]}}]}


def test_tool_calls_are_output():
    bodies = [
        body(call("", "grep", call_id="a"), 0.2, call('{"x":'), call("1}")),
        body(call('{"x": 1}', "grep", call_id="b")),
        body(call('{"x": 2}', "grep")),
        body(call('{"x": 1}', "read")),
        body(call('{"x": 1}', "grep"), call('{"x', "grep", index=1)),
        body(TEXT),
    ]
    cell = cell_of([Session(bodies)])
    assert cell.outputs[0] == cell.outputs[1] and len(set(cell.outputs) - {None}) == 5
    assert cell.last_token_ms[0] - cell.first_token_ms[0] > 50
    assert cell.outputs[-1] == digest(["", "hi", 9], 8), "as in the cells of a released sweep"


def test_each_servers_counts_are_read_and_a_refused_turn_is_named():
    sglang = {
        "cached_tokens_details": {"device": 30, "host": 2, "storage_backend": "file"},
        "spec_tokens_details": {"spec_correct_drafts_histogram": [2, 3]},
    }
    bodies = [
        body(TEXT, usage={"prompt_tokens_details": {"cached_tokens": 0}}),
        body(TEXT, sglext=sglang),
        {"script": None},
        body(TEXT, usage={"prompt_tokens_details": None}, timings={"draft_n_accepted": 6}),
    ]
    cell = cell_of([Session(bodies, "conversation 7")])
    assert (cell.cached_tokens, cell.rounds) == ([0, 32, None, None], [None, 5, None, 2])
    assert cell.prompt_lengths == [50, 50, 0, 50]
    assert cell.errors == {"conversation 7, turn 3: /v1/chat/completions answered 400: too long": 1}


@pytest.mark.parametrize(
    ("users", "sessions", "queued"),
    [
        (2, [(0,), (0.05,)], 0),
        (1, [(0,), (0.05,)], 1),
        (2, [(0, 0.05)], 1),
    ],
)
def test_latency_counts_from_the_scheduled_arrival(users, sessions, queued):
    slow = body(0.2, TEXT)
    cell = cell_of([Session([slow] * len(each), arrivals=each) for each in sessions], users)
    assert cell.queued == queued
    assert cell.first_token_ms[1] >= 199 + 150 * queued
    assert 1000 * cell.seconds >= 49 + cell.last_token_ms[1]
