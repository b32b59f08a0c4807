"""Stops, grammars, penalties, logprobs and reasoning tags, each inside a long run of copies."""

import itertools
import json
import re

import pytest
from transformers import AutoTokenizer

from sgl_eagle.common.models import Model
from sgl_eagle.launch.options import DEFAULT_MODEL
from support.servers import AUDITED, OVERLAP, serve
from support.thinker import ANSWER, THOUGHT

pytestmark = pytest.mark.full

RECORD = {"name": "Ada Lovelace", "born": 1815, "city": "London", "known_for": "the first program"}
LINE = json.dumps(RECORD)
PROMPT = f"{LINE}\n" * 3
SEEDED = {"temperature": 0.6, "top_p": 0.95, "sampling_seed": 1}
# Longer than any round of the drafter's.
LONG = 6


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(Model(DEFAULT_MODEL).fetch())


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("plain"), "--speculation", "off") as server:
        yield server


@pytest.fixture(scope="module", params=[[], ["--drafter", "copy"]], ids=["eagle", "copy"])
def copying(request, tmp_path_factory, tokenizer):
    with serve(tmp_path_factory.mktemp("copying"), *request.param, OVERLAP, env=AUDITED) as server:
        server.generate(tokenizer.encode(PROMPT), 200)  # The policy learns what a copy is worth.
        yield server


def steps_and_reply(server, plain, ids, **sampling):
    """Each step's tokens, once the reply is known to be the plain server's."""
    stream = [*server.stream(ids, 64, {"return_logprob": True, "top_logprobs_num": 2}, **sampling)]
    ours = stream[-1]
    theirs = plain.generate(ids, 64, {"return_logprob": True, "top_logprobs_num": 2}, **sampling)
    assert (ours["output_ids"], ours["text"]) == (theirs["output_ids"], theirs["text"])
    ours, theirs = ours["meta_info"], theirs["meta_info"]
    assert ours["finish_reason"] == theirs["finish_reason"]
    logprobs = [
        [e[0] for e in itertools.chain(each["output_token_logprobs"], *each["output_top_logprobs"])]
        for each in (ours, theirs)
    ]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-3)
    outputs = [[], *(step["output_ids"] for step in stream)]
    return [new[len(old) :] for old, new in itertools.pairwise(outputs)], stream[-1]


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        SEEDED,
        {"frequency_penalty": 0.5, "presence_penalty": 0.5},
        {"repetition_penalty": 1.1, **SEEDED},
        {"min_new_tokens": 40, "stop_token_ids": [198]},  # A line break.
        {"json_schema": json.dumps({"type": "object", "required": [*RECORD]})},
        # The grammar forbids the copy's last words.
        {"regex": re.escape(LINE.replace("first program", "first notes"))},
    ],
    ids=lambda sampling: "+".join(sampling) or "greedy",
)
def test_a_reply_and_its_logprobs_are_plain_decodings(copying, plain, tokenizer, sampling):
    steps, _ = steps_and_reply(copying, plain, tokenizer.encode(PROMPT), **sampling)
    assert max(map(len, steps)) >= LONG


@pytest.mark.parametrize("kind", ["stop", "stop_regex", "stop_token_ids", "max_new_tokens"])
def test_a_stop_cuts_a_run_wherever_it_falls(copying, plain, tokenizer, kind):
    ids, line, cut_runs = tokenizer.encode(PROMPT), tokenizer.encode(LINE), 0
    for at in range(12, len(line), 3):
        text = tokenizer.decode(line[at - 1 : at + 1])
        stops = {"stop": [text], "stop_regex": [re.escape(text)], "stop_token_ids": [line[at]]}
        steps, reply = steps_and_reply(copying, plain, ids, **{kind: stops.get(kind, at)})
        assert len(reply["output_ids"]) <= at + 1
        cut_runs += LONG <= len(steps[-1]) < 16
    assert cut_runs > 0


@pytest.mark.parametrize("source", ["eagle", "copy"])
def test_the_thinking_ends_inside_a_run(tmp_path, thinking_model, source):
    target, drafter = thinking_model
    flags = ["--drafter", drafter if source == "eagle" else "copy", OVERLAP]
    messages = [{"role": "user", "content": f"{THOUGHT}</think>{ANSWER}"}]
    body = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 60}
    tokenizer, chunks = AutoTokenizer.from_pretrained(target), []
    with serve(tmp_path, target, *flags, env=AUDITED) as server:
        for _ in range(10):
            with server.post("/v1/chat/completions", body | {"stream": True}, stream=True) as reply:
                lines = [line for line in reply.iter_lines() if line.startswith(b"data: {")]
            deltas = [
                choice["delta"] for line in lines for choice in json.loads(line[6:])["choices"]
            ]
            texts = [
                "".join(d.get(name) or "" for d in deltas) for name in ("reasoning", "content")
            ]
            assert texts == [THOUGHT, ANSWER]
            usage = server.post("/v1/chat/completions", body).json()["usage"]
            assert usage["reasoning_tokens"] == len(tokenizer.encode(f"{THOUGHT}</think>"))
            steps = server.stream(server.post("/tokenize", body).json()["tokens"], 60)
            outputs = [step["output_ids"] for step in steps]
            chunks += [new[len(old) :] for old, new in itertools.pairwise(outputs)]
    (end,) = tokenizer.encode("</think>")
    assert any(len(chunk) >= LONG and end in chunk[1:-1] for chunk in chunks)
