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
SCHEMA = {"type": "object", "properties": {name: {} for name in RECORD}, "required": [*RECORD]}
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
        {"json_schema": json.dumps(SCHEMA)},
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


def test_the_thinking_ends_inside_a_run(tmp_path, thinking_model):
    """The question quotes the reply."""
    target, _ = thinking_model
    flags = ["--drafter", "copy", "--speculation", "on", "--speculative-num-steps", 15, OVERLAP]
    messages = [{"role": "user", "content": f"{THOUGHT}</think>{ANSWER}"}]
    body = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 60}
    with serve(tmp_path, target, *flags, env=AUDITED) as server:
        with server.post("/v1/chat/completions", body | {"stream": True}, stream=True) as reply:
            events = [json.loads(line[6:]) for line in reply.iter_lines() if b"delta" in line]
        usage = server.post("/v1/chat/completions", body).json()["usage"]
        stream = server.stream(server.post("/tokenize", body).json()["tokens"], 60)
        outputs = [step["output_ids"] for step in stream]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    for field, text in {"reasoning": THOUGHT, "content": ANSWER}.items():
        assert "".join(delta.get(field) or "" for delta in deltas) == text
    thinking = AutoTokenizer.from_pretrained(target).encode(f"{THOUGHT}</think>")
    assert usage["reasoning_tokens"] == len(thinking)
    steps = [new[len(old) :] for old, new in itertools.pairwise(outputs)]
    assert any(len(step) >= LONG and thinking[-1] in step[1:-1] for step in steps), steps
