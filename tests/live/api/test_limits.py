"""The context's end, requests far too large and weight updates, with and without speculation."""

import contextlib
import functools
import json
from pathlib import Path

import anthropic
import openai
import pytest

from support import tiny
from support.reference import Reference
from support.sdks import sdk_clients
from support.servers import OVERLAP, accepted, serve

CONTEXT = 96
THRESHOLD = "--speculative-disable-batch-threshold=4"
SETUPS = {
    "llama-auto": [],
    "llama-on": ["--speculation=on", "--page-size=4"],
    "llama-tree": ["--speculative-eagle-topk=2"],
    "llama-copy": ["--drafter=copy", "--speculation=on"],
    "llama-tp2": ["--speculation=on", "--tp-size=2"],
    "deepseek-on": ["--speculation=on"],
    "glm-mtp": ["--speculative-algorithm=NEXTN", "--speculation=on", THRESHOLD],
}
QUICK = ("llama-auto", "llama-on")
COMMON = (
    *(f"--context-length={CONTEXT}", OVERLAP, "--enable-metrics"),
    *("--served-model-name=default", "--admin-api-key=admin"),
)
ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    """By model: its server with no speculation, its folder and its drafter's."""

    @functools.cache
    def start(model):
        folder = tmp_path_factory.mktemp(model)
        target, drafter = tiny.WITH_DRAFTERS[model](folder)
        return stack.enter_context(serve(folder, target, *COMMON)), target, drafter

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def plain(plain_server):
    return plain_server("llama")[0]


@pytest.fixture(
    scope="module",
    params=[pytest.param(s, marks=() if s in QUICK else pytest.mark.full) for s in SETUPS],
)
def pair(request, tmp_path_factory, plain_server):
    plain, target, drafter = plain_server(request.param.partition("-")[0])
    flags = [*COMMON, *SETUPS[request.param]]
    if drafter and "copy" not in request.param:
        flags.append(f"--drafter={drafter}")
    with serve(tmp_path_factory.mktemp("limits"), target, *flags) as server:
        yield plain, server, target, request.param


def outcome(server, prompt, tokens):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    reply = server.post("/generate", {"input_ids": prompt, "sampling_params": sampling})
    body = reply.json()
    if not reply.ok:
        return reply.status_code, body["error"]["message"]
    return reply.status_code, body["output_ids"], body["meta_info"]["finish_reason"]


def test_every_length_is_answered_as_without_speculation(pair):
    plain, server, _, _ = pair
    text, statuses = tiny.LIVELY[:3] * CONTEXT, set()
    for length in (4, 50, *range(CONTEXT - 20, CONTEXT + 2)):
        room = CONTEXT - length
        for tokens in (None, max(room, 1), max(room, 1) + 1):
            expected = outcome(plain, text[:length], tokens)
            assert outcome(server, text[:length], tokens) == expected, (length, tokens)
            statuses.add(expected[0])
            if tokens == room and expected[0] == 200:
                assert len(expected[1]) == room
    assert statuses == {200, 400}


def test_a_batch_reaches_the_end_of_the_context_together(pair):
    _, server, target, _ = pair
    prompts, reference = tiny.prompts(8, seed=3, longest=CONTEXT - 6), Reference(target)
    replies = server.generate(prompts, None, ignore_eos=True)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(prompt) + len(reply["output_ids"]) == CONTEXT
        reference.assert_greedy(prompt, reply)


def test_the_openai_routes_fill_the_context_alike(pair):
    plain, server, _, _ = pair
    options = {"temperature": 0, "model": "default", "extra_body": {"ignore_eos": True}}
    turn = [{"role": "user", "content": "Hi"}]

    def answers(live):
        client, claude = sdk_clients(live)
        text = client.completions.create(prompt=[50, 51], max_tokens=CONTEXT - 2, **options)
        chat = client.chat.completions.create(messages=turn, **options)
        room = CONTEXT - chat.usage.prompt_tokens
        chunks = client.chat.completions.create(
            messages=turn, max_tokens=room, stream=True, **options
        )
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        response = client.responses.create(input=turn, max_output_tokens=room, **options)
        message = claude.messages.create(
            model="default", messages=turn, max_tokens=room, extra_body={"temperature": 0}
        )
        assert text.usage.total_tokens == chat.usage.total_tokens == CONTEXT
        texts = text.choices[0].text, chat.choices[0].message.content, response.output_text
        return texts, streamed, message.content

    assert answers(server) == answers(plain)


def test_the_reason_for_the_depth_and_the_speed_up_are_reported(pair):
    _, server, _, setup = pair
    replies = [server.generate(prompt, 40, ignore_eos=True) for prompt in tiny.prompts(4)]
    assert server.post("/flush_cache?timeout=60", headers=ADMIN).ok
    state = server.speculation()
    assert server.metric("sgl_eagle:depth_reason", reason=state["depth_reason"]) == 1
    assert server.metric("sgl_eagle:depth_reason") == 1
    if setup != "llama-auto":
        assert accepted(replies) > 0
        assert (state["depth_reason"], state["estimated_speedup"]) == ("fixed", None)
        return
    assert state["depth_reason"] in ("fastest", "trial", "measuring")
    assert 0 < state["estimated_speedup"] == server.metric("sgl_eagle:estimated_speedup") <= 16
    server.generate([5] * (CONTEXT - 6), None, ignore_eos=True)
    assert server.speculation()["depth_reason"] == "context_end"


def test_a_weight_update_is_refused_before_anything_changes(pair):
    plain, server, target, setup = pair
    prompt = tiny.prompts(1)[0]
    has_checkpoint = not setup.endswith(("copy", "mtp"))
    for live, own in ((plain, False), (server, has_checkpoint)):
        if live.on_cuda and not own:
            continue  # SGLang updates these in place.
        for route, body in (
            ("/update_weights_from_disk", {"model_path": str(target)}),
            ("/update_weights_from_ipc", {"zmq_handles": {}}),
            ("/begin_weight_update", {}),
        ):
            reply = live.post(route, body, headers=ADMIN)
            assert reply.status_code == 400, reply.text
            assert ("a checkpoint of its own" if own else "packed at start") in reply.text
        Reference(target).assert_greedy(prompt, live.generate(prompt, 16, ignore_eos=True))
    if setup == "llama-auto" and not server.on_cuda:
        for selector, cause in (("target", "packed at start"), ("draft", "checkpoint of its own")):
            reply = server.post("/begin_weight_update", {"selector": selector}, headers=ADMIN)
            assert cause in reply.text
    if setup == "glm-mtp":
        body = {"model_path": str(target), "recapture_cuda_graph": True}
        reply = server.post("/update_weights_from_disk", body, headers=ADMIN)
        assert "only one draft depth" in reply.text


def bodies(text):
    turn = [{"role": "user", "content": text}]
    blocks = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    yield "/generate", {"text": text}
    yield "/generate", {"text": ["Hi", text], "stream": True}
    yield "/generate", {"text": "Hi", "sampling_params": {"stop": [text], "max_new_tokens": 1}}
    for stream in (False, True):
        options = {"model": "default", "stream": stream}
        yield "/v1/completions", {"prompt": text, **options}
        yield "/v1/chat/completions", {"messages": turn, **options}
        yield "/v1/responses", {"input": text, **options}
        yield "/v1/messages", {"messages": blocks, "max_tokens": 4, **options}
    yield "/v1/messages/count_tokens", {"model": "default", "messages": turn}
    yield "/tokenize", {"prompt": text}
    yield "/v1/score", {"query": text, "items": ["a"], "label_token_ids": [5]}


@contextlib.contextmanager
def growing_by_less_than(server, megabytes):
    """The peak memory of the process that holds the HTTP server."""
    port = int(server.url.rpartition(":")[2])
    http = next(p for p in server.processes() for c in p.net_connections() if c.laddr.port == port)
    folder, before = Path(f"/proc/{http.pid}"), http.memory_info().rss
    (folder / "clear_refs").write_text("5")
    yield
    peak = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    assert peak - before < megabytes * 1e6


@pytest.mark.parametrize(
    ("megabytes", "status", "cause"),
    [(10, 400, f"maximum context length is {CONTEXT} tokens"), (50, 413, "limit of 32 MiB")],
)
def test_a_huge_text_is_refused_in_little_memory(plain, megabytes, status, cause):
    for route, body in bodies("word " * (megabytes * 200_000)):
        with growing_by_less_than(plain, 200):
            reply = plain.post(route, body)
        assert cause in reply.text, (route, reply.text[:300])
        # SGLang's own route starts its stream before it reads the prompt.
        assert reply.status_code == status or (route == "/generate" and body.get("stream")), route
    assert plain.generate([5, 6], 2, ignore_eos=True)["output_ids"]


def test_the_sdks_name_a_body_that_is_too_large(plain):
    turn = [{"role": "user", "content": "x" * (33 << 20)}]
    client, claude = sdk_clients(plain)
    with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
        claude.messages.create(model="default", messages=turn, max_tokens=1)
    with pytest.raises(openai.APIStatusError, match="--max-request-mib"):
        client.chat.completions.create(model="default", messages=turn)


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 413)])
def test_the_body_limit_is_exact(plain, is_chunked, extra, status):
    body = json.dumps({"text": "Hi", "sampling_params": {"max_new_tokens": 1}}).encode()
    body = body.ljust((32 << 20) + extra)
    headers = {"Content-Type": "application/json"}
    reply = plain.post("/generate", data=iter([body]) if is_chunked else body, headers=headers)
    assert reply.status_code == status


@pytest.mark.full
def test_a_long_text_that_fits_is_served_and_the_limit_can_be_set(tmp_path):
    target, _ = tiny.llama(tmp_path)
    file = target / "tokenizer.json"
    tokenizer, word = json.loads(file.read_text()), "y" * 512
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": word}, "content": "y"}
    file.write_text(json.dumps(tokenizer))
    with serve(tmp_path, target, "--max-request-mib=1") as server:
        body = {"text": word * 600, "sampling_params": {"max_new_tokens": 1}}
        assert server.post("/generate", body).json()["meta_info"]["prompt_tokens"] == 600
        assert "limit of 1 MiB" in server.post("/generate", {"text": "y" * (1 << 20)}).text
