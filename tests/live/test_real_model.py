"""SmolLM2-135M-Instruct with the built-in drafter: plain, chain and tree servers, side by side."""

import itertools
import json
import re
import shlex
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import openai
import pytest
import scipy.stats
import torch

from sgl_eagle.common.models import Model
from sgl_eagle.launch.options import DEFAULT_MODEL
from support.reference import Reference
from support.servers import (
    ALL_CORES,
    DRAFTER_ALONE,
    LOOPBACK,
    OVERLAP,
    accepted,
    at_once,
    serve,
    sgl_eagle,
)

THRESHOLD = 2
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that reverses a string.",
    "List three tips for a job interview.",
    "Translate 'good morning' into French.",
]
COUNTING = "Here are the numbers: 1, 2, 3, 4, 5, 6, 7,"
SEEDED = {"temperature": 0.6, "top_p": 0.95}
ALL = pytest.mark.parametrize("server", ["plain", "chain", "tree"], indirect=True)
DRAFTING = pytest.mark.parametrize("server", ["chain", "tree"], indirect=True)


def _server(*flags):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        with serve(tmp_path_factory.mktemp("server"), *flags) as server:
            yield server

    return fixture


plain = _server("--speculation", "off")
chain = _server(
    *DRAFTER_ALONE,
    "--speculative-disable-batch-threshold",
    THRESHOLD,
    "--enable-metrics",
    OVERLAP,
)
tree = _server("--speculative-eagle-topk", 3, "--speculative-num-draft-tokens", 8)


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def reference():
    return Reference(Model(DEFAULT_MODEL).fetch())


@pytest.fixture(scope="module")
def prompts(reference):
    return [reference.chat(question) for question in QUESTIONS]


def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def chat(server, question, **options):
    messages = [{"role": "user", "content": question}]
    options = {"temperature": 0, "max_tokens": 24, **options}
    return client(server).chat.completions.create(model=DEFAULT_MODEL, messages=messages, **options)


def test_says_what_it_decided_and_its_curl_example_works(chain):
    assert re.search(rf"device: +{'CUDA' if chain.on_cuda else 'CPU'}", chain.log)
    assert re.search(r"speculation: +EAGLE3, the built-in drafter, fixed depth 3", chain.log)
    assert "Traceback" not in chain.log
    _, url, _, header, _, body = shlex.split(re.search(r"^ +curl .*", chain.log, re.MULTILINE)[0])
    reply = chain.http.post(url, body, headers=dict([header.split(": ")]))
    assert reply.json()["choices"][0]["message"]["content"]


def test_listens_on_loopback_alone(chain):
    port = int(chain.url.rpartition(":")[2])
    listening = chain.listening()
    assert ("127.0.0.1", port) in listening
    assert {ip for ip, _ in listening} <= LOOPBACK


def test_an_idle_server_sleeps(chain):
    if chain.on_cuda:
        pytest.skip("only a CPU's scheduler sleeps when idle")

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in chain.processes())

    before = used()
    time.sleep(4)
    assert used() - before < 1  # A spinning scheduler uses all 4 seconds.


def test_speculation_keeps_the_request_limit(plain, chain):
    limits = [
        server.info()["internal_states"][0]["effective_max_running_requests_per_dp"]
        for server in (plain, chain)
    ]
    assert limits[0] == limits[1] > 48


def test_openai_chat_whole_and_streamed(chain, reference, prompts):
    greedy = reference.model.generate(torch.tensor([prompts[0]]), max_new_tokens=24)
    expected = reference.tokenizer.decode(greedy[0, len(prompts[0]) :], skip_special_tokens=True)
    whole = chat(chain, QUESTIONS[0])
    chunks = chat(chain, QUESTIONS[0], stream=True)
    assert whole.choices[0].message.content == expected
    assert whole.usage.completion_tokens == 24
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_openai_completions_whole_and_streamed(chain):
    complete = partial(
        client(chain).completions.create,
        model=DEFAULT_MODEL,
        prompt=COUNTING,
        temperature=0,
        max_tokens=11,
    )
    whole = complete().choices[0].text
    assert whole.startswith(" 8, 9, 10")
    assert "".join(chunk.choices[0].text for chunk in complete(stream=True)) == whole


@ALL
def test_greedy_equals_transformers(server, reference, prompts):
    logprobs = {"return_logprob": True}
    replies = [server.generate(prompt, 48, logprobs) for prompt in prompts[:2]]
    replies += server.generate(prompts[2:], 48, logprobs)
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.assert_greedy(prompt, reply)
    assert (accepted(replies) > 20) == (server.info()["speculative_algorithm"] == "EAGLE3")


def test_drafting_stops_and_resumes_within_one_request(chain, reference, prompts):
    steps = chain.stream(prompts[0], 160, ignore_eos=True)
    for _ in range(4):
        next(steps)
    crowd = chain.generate(prompts * 2, 12, ignore_eos=True)
    accepted_so_far = chain.metric("sgl_eagle:accepted_drafts_total")
    *_, reply = steps

    assert chain.metric("sgl_eagle:accepted_drafts_total") > accepted_so_far
    stats = reply["meta_info"]
    assert stats["spec_verify_ct"] - stats["spec_num_proposed_drafts"] / 3 >= 8
    for prompt, each in zip([prompts[0], *prompts * 2], [reply, *crowd], strict=True):
        reference.assert_greedy(prompt, each)


def test_text_written_while_off_is_drafted_from_as_well_as_any(chain, prompts):
    def go_on_from(replies):
        texts = [p + reply["output_ids"] for p, reply in zip(prompts, replies, strict=True)]
        stats = [chain.generate(text, 32, ignore_eos=True)["meta_info"] for text in texts]
        assert all(s["cached_tokens"] >= len(t) - 2 for s, t in zip(stats, texts, strict=True))
        chain.flush()
        return sum(each["spec_verify_ct"] for each in stats)

    chain.flush()
    undrafted = chain.generate(prompts, 32, ignore_eos=True)
    assert all(reply["meta_info"]["spec_num_proposed_drafts"] <= 6 for reply in undrafted)
    after_off = go_on_from(undrafted)
    never_off = go_on_from([chain.generate(prompt, 32, ignore_eos=True) for prompt in prompts])
    assert after_off == pytest.approx(never_off, rel=0.02)
    assert never_off < 4 * 31 / 1.3


@pytest.mark.parametrize("others", [THRESHOLD - 1, THRESHOLD])
def test_only_a_batch_above_the_threshold_goes_undrafted(chain, prompts, others):
    streams = [chain.stream(prompts[1], 2000, ignore_eos=True) for _ in range(others)]
    for stream in streams:
        next(stream)
    stats = chain.generate(prompts[0], 14)["meta_info"]
    for stream in streams:
        stream.close()
    chain.flush()  # It waits until the disconnected requests are gone.
    depth = 3 if others < THRESHOLD else 0
    assert stats["spec_num_proposed_drafts"] == depth * stats["spec_verify_ct"]
    assert stats["spec_verify_ct"] + stats["spec_num_correct_drafts"] >= 13


def test_a_seed_gives_the_same_text_on_every_server(plain, chain, tree, reference, prompts):
    outputs = set()
    for seed in (1, 2, -(2**63)):
        sampling = {**SEEDED, "sampling_seed": seed}
        replies = [server.generate(prompts[0], 32, **sampling) for server in (plain, chain, tree)]
        output = replies[0]["output_ids"]
        assert output == replies[1]["output_ids"] == replies[2]["output_ids"]
        assert output == reference.draws(prompts[0], output, **sampling)
        assert accepted(replies) > 0
        outputs.add(tuple(output))
    assert len(outputs) == 3


@ALL
def test_a_seed_ignores_its_neighbours(server, plain):
    def text(server, **options):
        return chat(server, QUESTIONS[2], **options).choices[0].message.content

    neighbours = [{}, {"temperature": 1.5}, {"temperature": 1.0, "extra_body": {"top_k": 5}}]
    calls = [partial(text, server, **options) for options in [{**SEEDED, "seed": 7}, *neighbours]]
    seeded, greedy, *_ = at_once(calls)
    assert seeded == text(plain, **SEEDED, seed=7)
    assert greedy == text(plain)


@DRAFTING
def test_seeded_logprobs_match_plain_decoding(server, plain, prompts):
    ours, theirs = (
        each.generate(prompts[0], 16, {"return_logprob": True}, **SEEDED, sampling_seed=3)
        for each in (server, plain)
    )
    assert ours["output_ids"] == theirs["output_ids"]
    assert [entry[0] for entry in ours["meta_info"]["output_token_logprobs"]] == pytest.approx(
        [entry[0] for entry in theirs["meta_info"]["output_token_logprobs"]], abs=1e-3
    )


def test_unseeded_sampling_follows_the_targets_distribution(tree, reference, prompts):
    """Each token's place in its cumulative distribution is uniform if it was drawn from it."""
    temperature, top_p, places = 1.0, 0.95, []
    replies = tree.generate([prompts[0]] * 40, 16, temperature=temperature, top_p=top_p)
    jitter = torch.Generator().manual_seed(0)
    for output in (reply["output_ids"] for reply in replies):
        probs = (reference.logits(prompts[0], output).double() / temperature).softmax(-1)
        ranked = probs.sort(descending=True).values
        support = (ranked * (ranked.cumsum(-1) - ranked < top_p)).sum(-1)
        own = probs[range(len(output)), output]
        above = (probs * (probs > own[:, None])).sum(-1)
        assert above.max() < top_p + 1e-3
        place = (above + own * torch.rand(len(output), generator=jitter)) / support
        places += place[1:].tolist()  # The first token comes from prefill, the rest from verify.
    assert scipy.stats.kstest(places, "uniform").pvalue > 1e-5
    assert len({tuple(reply["output_ids"]) for reply in replies}) > 30
    assert accepted(replies) > 20


def test_unseeded_turns_of_a_session_differ(chain, prompts):
    def turn():
        session = chain.post("/open_session", {"capacity_of_str_len": 1000}).json()
        reply = chain.generate(prompts[0], 12, {"session_params": {"id": session}}, temperature=2.0)
        chain.post("/close_session", {"session_id": session})
        return reply["output_ids"]

    assert turn() != turn()


SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["blue", "red"]}, "sure": {"type": "boolean"}},
    "required": ["colour", "sure"],
}


@DRAFTING
@pytest.mark.parametrize(
    "sampling",
    [
        {"frequency_penalty": 0.8, "presence_penalty": 0.5},
        {"repetition_penalty": 1.5, **SEEDED, "sampling_seed": 5},
        {"json_schema": json.dumps(SCHEMA)},
        {"regex": r"The sky is (blue|red) because [a-z ]{5,30}\.", "stop": ["zzz"]},
        {"regex": r"[A-Za-z ]{20,60}\.", **SEEDED, "sampling_seed": 6},
    ],
    ids=lambda sampling: "+".join(sampling),
)
def test_penalties_and_grammars_match_plain_decoding(server, plain, prompts, sampling):
    ours, theirs = (each.generate(prompts[0], 24, **sampling) for each in (server, plain))
    assert ours["output_ids"] == theirs["output_ids"]
    assert ours["meta_info"]["finish_reason"] == theirs["meta_info"]["finish_reason"]


@DRAFTING
def test_the_earliest_stop_wins_inside_an_accepted_run(server, plain, reference, prompts):
    steps = [step["output_ids"] for step in server.stream(prompts[0], 48)]
    # The first step that accepts two tokens whose texts are both new.
    text = reference.tokenizer.decode
    before, first, second = next(
        (done, *new[len(done) : len(done) + 2])
        for done, new in itertools.pairwise(steps)
        if len(new) >= len(done) + 2
        and all(text(new[n]) not in text(new[:n]) for n in (len(done), len(done) + 1))
    )
    for stops in (
        {"stop": [text(second), text(first)]},
        {"stop": [text(second)], "stop_token_ids": [first]},
    ):
        ours, theirs = (each.generate(prompts[0], 48, **stops) for each in (server, plain))
        assert ours["output_ids"] == theirs["output_ids"] == [*before, first]
        assert ours["text"] == theirs["text"]
        assert ours["meta_info"]["finish_reason"] == theirs["meta_info"]["finish_reason"]


@ALL
def test_streamed_logprobs_have_one_entry_per_token(server, plain):
    tokens = [e.token for e in chat(plain, QUESTIONS[0], logprobs=True).choices[0].logprobs.content]
    for stop in tokens[2:8]:
        whole = chat(plain, QUESTIONS[0], logprobs=True, stop=[stop]).choices[0].logprobs.content
        chunks = chat(server, QUESTIONS[0], logprobs=True, stop=[stop], stream=True)
        parts = [chunk.choices[0].logprobs for chunk in chunks]
        streamed = [entry.token for part in parts if part for entry in part.content]
        assert streamed == [entry.token for entry in whole]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/generate", {"text": ""}, "empty"),
        ("/generate", {"input_ids": [[5], []]}, "empty"),
        ("/v1/completions", {"prompt": ["hi", ""]}, "empty"),
        ("/v1/completions", {"prompt": [49152]}, "49152"),
        ("/generate", {"input_ids": [-1, 5]}, "-1"),
    ],
)
def test_a_bad_prompt_gets_400_and_other_requests_go_on(chain, prompts, route, body, cause):
    other = chain.stream(prompts[0], 12)
    next(other)
    reply = chain.post(route, {"model": DEFAULT_MODEL, **body})
    assert reply.status_code == 400
    assert cause in reply.text
    assert len([*other][-1]["output_ids"]) == 12
    assert "Traceback" not in chain.log


def test_acceptance_figures_are_current_after_one_short_request(chain, prompts):
    chain.flush()
    names = ["sgl_eagle:proposed_drafts_total", "sgl_eagle:accepted_drafts_total"]
    before = [chain.metric(name) for name in names]
    stats = chain.generate(prompts[0], 14)["meta_info"]
    proposed, correct = stats["spec_num_proposed_drafts"], stats["spec_num_correct_drafts"]
    length = pytest.approx(1 + correct / stats["spec_verify_ct"])
    assert chain.info()["internal_states"][0]["avg_spec_accept_length"] == length
    assert chain.metric("sglang:spec_accept_length") == length
    assert chain.metric("sglang:spec_accept_rate") == pytest.approx(correct / proposed)
    assert [chain.metric(name) for name in names] == [before[0] + proposed, before[1] + correct]


def test_the_accept_length_benchmark_counts_the_servers_rounds(chain, prompts, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_text("\n".join(QUESTIONS[:2]))
    script = Path(__file__).parents[2] / "benchmarks/scripts/accept_length.py"
    command = [sys.executable, script, chain.url, file, "--max-tokens=12"]
    printed = subprocess.check_output(command, text=True).split()[1]
    rounds = sum(reply["meta_info"]["spec_verify_ct"] for reply in chain.generate(prompts[:2], 12))
    assert float(printed) == pytest.approx(2 * 11 / rounds, abs=1e-3)


def test_check_passes_a_model_that_does_not_think(chain):
    prompts = ["--prompt", "What is the capital of France?", "--prompt", QUESTIONS[0]]
    result = sgl_eagle("check", chain.url, *prompts, "--max-tokens", 32, "--timeout", 500, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["model"], report["reasoning_fields"]) == (DEFAULT_MODEL, [])
    assert report["accept_length"] > 1.2
    others = {name: f["status"] for name, f in report["checks"].items() if f["status"] != "ok"}
    assert others == {"truncation": "warn"}  # The second answer needs more than 32 tokens.


@pytest.mark.full
def test_tp_2_pads_heads_that_do_not_divide(tmp_path, chain, reference, prompts):
    with serve(tmp_path, "--tp-size", 2, *DRAFTER_ALONE, OVERLAP, gpus=0, env=ALL_CORES) as server:
        reply = server.generate(prompts[0], 48, {"return_logprob": True})
    reference.assert_greedy(prompts[0], reply)
    assert accepted([reply]) == accepted([chain.generate(prompts[0], 48)]) > 0
