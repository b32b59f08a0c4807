"""An abort ends the request that it names, and no other."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.routes import PROMPT, QUESTION
from support.servers import OVERLAP, serve

LENGTH = 300
ADMIN_KEY = "admin"
SETUPS = [
    pytest.param(["--speculation=on"], id="on"),
    pytest.param(["--speculation=off"], id="off", marks=pytest.mark.full),
    pytest.param(
        ["--speculation=on", "--tokenizer-worker-num=2"], id="workers", marks=pytest.mark.full
    ),
]
_numbers = itertools.count()


@pytest.fixture(scope="module", params=SETUPS)
def server(request, tmp_path_factory, tiny_llama):
    drafter = [] if "--speculation=off" in request.param else ["--drafter", tiny_llama[1]]
    flags = [*request.param, *drafter, OVERLAP, "--admin-api-key", ADMIN_KEY]
    with serve(tmp_path_factory.mktemp("aborts"), tiny_llama[0], *flags) as server:
        yield server


@pytest.fixture
def job():
    """A new id for each test, since SGLang remembers an abort that found nothing."""
    return f"job{next(_numbers)}-1"


def body(route, rid, n=1, prompts=None, tokens=LENGTH):
    prompt = [PROMPT] * prompts if prompts else PROMPT
    if route == "/generate":
        params = {"temperature": 0, "max_new_tokens": tokens, "n": n}
        return {"rid": rid, "text": prompt, "sampling_params": params}
    question = {"messages": QUESTION} if "chat" in route else {"prompt": prompt}
    return {"rid": rid, "temperature": 0, "max_tokens": tokens, "n": n, **question}


def finishes(reply):
    """The index and the finish reason of each choice in a reply or an event, if it has ended."""
    if "choices" in reply:
        return {each["index"]: each["finish_reason"] for each in reply["choices"]}
    return {reply.get("index", 0): (reply["meta_info"]["finish_reason"] or {}).get("type")}


class Running:
    """A stream that has given its first event."""

    def __init__(self, server, rid, route="/generate", **options):
        fields = body(route, rid, **options) | {"stream": True}
        self.reply = server.post(route, fields, stream=True)
        assert self.reply.ok, self.reply.text
        lines = self.reply.iter_lines(chunk_size=None)
        self._events = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
        self._first = next(self._events)

    def ends(self):
        events = [self._first, *self._events]
        found = {i: why for event in events for i, why in finishes(event).items() if why}
        return [found[index] for index in sorted(found)]


def administer(server, route, **fields):
    assert server.post(route, fields, headers={"Authorization": f"Bearer {ADMIN_KEY}"}).ok


def abort(server, rid):
    administer(server, "/abort_request", rid=rid)


def test_ids_that_start_alike_run_on(server, job):
    others = [Running(server, job + suffix) for suffix in ("0", "1", "_0")]
    named = Running(server, job, tokens=1000)
    abort(server, job)
    assert named.ends() == ["abort"]
    assert [other.ends() for other in others] == [["length"]] * 3


def test_every_prompt_and_sample_of_the_request_ends(server, job):
    other = Running(server, f"{job}0", n=2, tokens=1000)
    shapes = [{"n": 3}, {"prompts": 2}, {"n": 2, "prompts": 2}]
    cases = [*itertools.product(["/generate", "/v1/completions"], shapes)]
    for number, (route, shape) in enumerate([*cases, ("/v1/chat/completions", {"n": 3})]):
        rid = f"{job}-{number}" if number else job
        named = Running(server, rid, route, tokens=1000, **shape)
        abort(server, rid)
        assert named.ends() == ["abort"] * shape.get("n", 1) * shape.get("prompts", 1)
    assert other.ends() == ["length"] * 2


def test_one_prompt_of_a_batch_ends_alone(server, job):
    listed = Running(server, [job, f"{job}0"], prompts=2, n=2)
    abort(server, job)
    numbered = Running(server, f"{job}b", prompts=11)
    abort(server, f"{job}b_1")
    assert listed.ends() == ["abort", "abort", "length", "length"]
    assert numbered.ends() == ["length", "abort", *["length"] * 9]


@pytest.mark.parametrize("route", ["/generate", "/v1/chat/completions"])
def test_samples_end_that_have_not_started(server, job, route):
    if server.info()["tokenizer_worker_num"] > 1:
        pytest.skip("with several HTTP workers, the abort must not overtake its batch")
    administer(server, "/pause_generation", mode="in_place")
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(server.post, route, body(route, job, n=2, tokens=1000))
        abort(server, job)
        administer(server, "/continue_generation")
        reply = sent.result().json()
    replies = reply if isinstance(reply, list) else [reply]
    assert [why for each in replies for why in finishes(each).values()] == ["abort"] * 2


def test_a_client_that_leaves_ends_only_its_own(server, job):
    other = Running(server, f"{job}0")
    Running(server, job, tokens=1000).reply.close()
    assert other.ends() == ["length"]


@pytest.mark.full
def test_a_finished_stream_does_not_end_the_next_request_with_its_id(server, job):
    assert Running(server, job, tokens=2).ends() == ["length"]
    again = Running(server, job)
    administer(server, "/pause_generation", mode="in_place")
    time.sleep(3)  # SGLang cleans up two seconds after a stream closes.
    administer(server, "/continue_generation")
    assert again.ends() == ["length"]
