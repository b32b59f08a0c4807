"""The check against a stand-in for llama.cpp, whose answers follow its source."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sgl_eagle.check.judge import judge
from sgl_eagle.check.probe import ProbeSettings, probe


def check(message, finish="stop", rendered="assistant\n"):
    chats = []

    async def answer(request):
        match request.path:
            case "/v1/models":
                card = {"id": "m", "owned_by": "llamacpp", "meta": {"n_ctx": 512}}
                return web.json_response({"data": [card]})
            case "/apply-template":
                return web.json_response({"prompt": rendered})
            case "/metrics":
                counts = {"drafts": 2, "draft_tokens": 6, "accepted_tokens": 3}.items()
                lines = [f"llamacpp:spec_decode_num_{k}_total {n * len(chats)}" for k, n in counts]
                return web.Response(text="\n".join(lines))
            case "/v1/chat/completions":
                chats.append(await request.json())
                key = "delta" if chats[-1].get("stream") else "message"
                text = json.dumps({"choices": [{key: message, "finish_reason": finish}]})
                events = f"data: {text}\n\ndata: [DONE]\n\n"
                return web.Response(text=events if key == "delta" else text)
        return web.Response(status=404)

    async def run():
        app = web.Application()
        app.router.add_route("*", "/{route:.*}", answer)
        async with TestServer(app) as server:
            return judge(await probe(f"http://127.0.0.1:{server.port}", ProbeSettings()))

    return asyncio.run(run())


def test_its_drafts_are_counted():
    report = check({"content": "5"})
    assert (report.failed, report.accept_length) == ([], 2.5)


def test_a_full_context_is_not_blamed_on_max_tokens():
    verdict = check({"content": "5"}, "length").checks["truncation"]
    assert "256 tokens" in verdict.detail
    assert "the context length of the server" in verdict.fix


def test_thinking_that_the_prompt_opened_is_found():
    verdict = check({"content": "Let me add"}, "length", "<think>").checks["reasoning"]
    assert verdict.status == "fail"
    assert "--reasoning-format deepseek" in verdict.fix


@pytest.mark.parametrize("message", [{"content": "<think>a</think>5"}, {"reasoning_content": "5"}])
def test_a_fix_names_a_flag_that_it_has(message):
    report = check(message)
    assert {"--reasoning-format" in report.checks[name].fix for name in report.failed} == {True}
