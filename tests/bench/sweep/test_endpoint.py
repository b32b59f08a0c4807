"""The sweep against a stand-in for llama.cpp, whose answers follow its source."""

import asyncio
from dataclasses import dataclass, field

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sgl_eagle.bench.report.notes import warnings
from sgl_eagle.bench.sweep.counters import cell_drafts
from sgl_eagle.bench.sweep.endpoint import Endpoint
from sgl_eagle.bench.sweep.results import CellDrafts
from sgl_eagle.client.metrics import prometheus_counters


@dataclass
class LlamaCpp:
    may_erase: bool = True
    cache_ram: bool = False
    slots: dict = field(default_factory=dict)
    saved: set = field(default_factory=set)

    async def answer(self, request):
        body = await request.json() if request.method == "POST" else None
        match request.path.split("/")[1:]:
            case ["v1", "models"]:
                return web.json_response({"data": [{"id": "m", "owned_by": "llamacpp"}]})
            case ["props"]:
                return web.json_response({"total_slots": 3, "build_info": "b1", "model_path": "/m"})
            case ["tokenize"]:
                return web.json_response({"tokens": [7] * len(body.get("content", "").split())})
            case ["slots", slot] if self.may_erase and request.query["action"] == "erase":
                self.slots.pop(int(slot), None)
                return web.json_response({})
            case ["completion"]:
                self.saved.update(self.slots.values() if self.cache_ram else ())
                hit = body["prompt"] in {*self.slots.values(), *self.saved}
                self.slots[2] = body["prompt"]
                return web.json_response({"timings": {"cache_n": 31 * hit}})
        return web.Response(status=501)

    def serve(self, use):
        async def run():
            app = web.Application()
            app.router.add_route("*", "/{route:.*}", self.answer)
            async with TestServer(app) as server:
                endpoint = await Endpoint.connect(f"http://127.0.0.1:{server.port}", None)
                return endpoint.facts, await use(endpoint)

        return asyncio.run(run())


def test_the_slots_of_llamacpp_are_erased_before_a_cell():
    server = LlamaCpp()
    facts, fields = server.serve(Endpoint.begin_cell)
    assert (server.slots, fields) == ({}, {"model": "m"})
    known = {"version": "b1", "request_limit": 3, "prompt_cache": "flushed"}
    assert facts == {"engine": "llamacpp", "model": "m", **known}


@pytest.mark.parametrize("server", [LlamaCpp(may_erase=False), LlamaCpp(cache_ram=True)])
def test_a_prompt_cache_that_cannot_be_emptied_is_not_used(server):
    facts, fields = server.serve(Endpoint.begin_cell)
    assert (facts["prompt_cache"], fields["cache_prompt"]) == ("off", False)


@pytest.mark.parametrize(
    ("known", "note"),
    [
        ({"prompt_cache": "flushed"}, None),
        ({"prompt_cache": "off"}, "--cache-ram 0"),
        ({}, "was not flushed"),
    ],
)
def test_the_report_says_what_became_of_the_cache(sweep_of, known, note):
    results = sweep_of([])
    results.servers = {"off": {"engine": "llamacpp", **known}}
    notes = [each for each in warnings(results, []) if each.startswith("off")]
    assert [note in each for each in notes] == [True] * bool(note)


def test_llamacpp_sizes_the_context():
    _, scale = LlamaCpp().serve(lambda endpoint: endpoint.characters_per_token("ab cd "))
    assert scale == 3


def test_the_counters_of_llamacpp_are_read_and_zero_means_no_speculation():
    name = "llamacpp:spec_decode_num"
    idle = prometheus_counters(f"# TYPE {name}_drafts_total counter\n{name}_drafts_total 0\n")
    busy = prometheus_counters(
        f'{name}_drafts_total 4\n{name}_accepted_tokens_per_pos_total{{position="0"}} 3\n'
    )
    assert cell_drafts(idle, idle, [[]], 10, None) is None
    assert cell_drafts(idle, busy, [[]], 10, None) == CellDrafts(
        rounds=7, proposed_by_position=[4], accepted_by_position=[3]
    )
