"""A model's own MTP head as the drafter, on a tiny DeepSeek-V3 and a tiny GLM-5."""

import itertools
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from support import tiny
from support.reference import Reference
from support.servers import OVERLAP, accepted, at_once, serve

PROBE = Path(tiny.__file__).with_name("probe")
THRESHOLD = ("--speculative-disable-batch-threshold", 2)
NEXTN = ("--speculative-algorithm", "NEXTN")
MODELS = {"deepseek": tiny.deepseek_mtp, "glm": tiny.glm_mtp}
SAMPLINGS = [
    {"temperature": 3.0, "sampling_seed": 0},
    {"temperature": 4.0, "top_p": 0.8, "sampling_seed": 1},
    {"temperature": 6.0, "top_k": 7, "top_p": 0.7, "min_p": 0.05, "sampling_seed": 2},
]
PROMPTS = [[3 + (n * step) % 250 for n in range(50)] for step in (7, 11, 13)]
SLOW_SETUPS = ("deepseek-tp2", "glm-tp2", "glm-no-overlap", "glm-unshared")


def probed(folder, **variables):
    return {"env": {"PYTHONPATH": str(PROBE), "PROBE_FOLDER": str(folder), **variables}, "gpus": 0}


def records(folder, name):
    return [torch.load(file) for file in sorted(folder.glob(f"{name}.*.pt"))]


def chains(folder, name):
    """By the request's length: its newest token, then that round's drafts."""
    rows = [map(int, line.split()) for line in (folder / f"{name}.chains").read_text().splitlines()]
    return {length: chain for length, *chain in rows}


def outlast_two_others(server, name, tokens=60, **sampling):
    """The prompt and reply of a request that is not drafted until the two others end."""
    server.flush()
    settings = {"temperature": 0, "ignore_eos": True, **sampling}
    lengths = [{**settings, "max_new_tokens": count} for count in (tokens, 20, 20)]
    body = {"input_ids": PROMPTS, "sampling_params": lengths, "rid": [name, "b", "c"]}
    return PROMPTS[0] + server.post("/generate", body).json()[0]["output_ids"]


def assert_drafts_as_if_always_on(server, folder, name, tokens, **sampling):
    """Each of the first chains is the one that the whole head drafts after a prefill up to it."""
    drafted = list(chains(folder, name).items())[:4]
    assert len(drafted) == 4
    for length, chain in drafted:
        server.flush()
        whole = f"probe-whole-{name}-{length}"
        server.generate(tokens[:length], 2, {"rid": whole}, ignore_eos=True, **sampling)
        assert chain == chains(folder, whole)[length]


@pytest.fixture(
    scope="module",
    params=[*MODELS, *(pytest.param(setup, marks=pytest.mark.full) for setup in SLOW_SETUPS)],
)
def switching(request, tmp_path_factory):
    """A server that is given no mode, so it tunes its depth, under a threshold."""
    folder, setup = tmp_path_factory.mktemp("mtp"), request.param
    options = {"shares": False} if "unshared" in setup else {}
    target = MODELS[setup.partition("-")[0]](folder, **options)
    flags = ["--speculative-algorithm", "EAGLE" if setup == "deepseek" else "NEXTN", *THRESHOLD]
    flags += [
        "--tp-size",
        2 if "tp2" in setup else 1,
        *([] if "no-overlap" in setup else [OVERLAP]),
    ]
    with serve(folder, target, *flags, **probed(folder)) as server:
        yield server, Reference(target), folder


def test_greedy_and_seeded_replies_are_plain_decodings_while_the_depth_tunes_itself(switching):
    server, reference, _ = switching
    assert server.info()["eagle_speculation"] == "auto"
    prompts, logprobs = tiny.prompts(6), {"return_logprob": True}
    replies = [server.generate(prompt, 32, logprobs) for prompt in prompts[:3]]
    replies += server.generate(prompts[3:], 32, logprobs)
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.assert_greedy(prompt, reply)
    assert accepted(replies) > 0

    calls = [partial(server.generate, prompts[0], 24, ignore_eos=True, **s) for s in SAMPLINGS]
    replies = [*(call() for call in calls), *at_once(calls)]
    for sampling, reply in zip(SAMPLINGS * 2, replies, strict=True):
        assert reply["output_ids"] == reference.draws(prompts[0], reply["output_ids"], **sampling)
    assert accepted(replies) > 0
    counts = server.speculation()
    assert counts["rounds_by_depth"]["0"] > 0
    assert len(counts["rounds_by_depth"]) > 2
    assert counts["accepted_by_position"][1] > 0


def test_an_undrafted_round_is_a_replayed_decode_step_that_plans_no_attention(switching):
    server, _, folder = switching
    outlast_two_others(server, "probe-off", tokens=20)
    rounds = [each for each in records(folder, "probe-off") if each["kind"] == "round"]
    assert len(rounds) >= 15
    for each in rounds[1:15]:
        assert (each["depth"], each["calls"]) == (0, {})
    assert "run the whole drafter" not in server.log


def test_the_head_resumes_as_if_it_had_never_stopped(switching):
    """Its cache, its indexer's cache, its first draft and the keys that its steps share."""
    server, reference, folder = switching
    tokens, names = outlast_two_others(server, "probe-resumed"), itertools.count()
    reference.assert_greedy(PROMPTS[0], {"output_ids": tokens[50:], "meta_info": {}})
    states = records(folder, "probe-resumed")
    assert sum(each["kind"] == "round" and not each["depth"] for each in states) >= 15
    resumed = next(each for each in states if each["kind"] == "first draft")
    assert resumed["length"] >= 65

    # A long prompt's first draft waits for its first drafted round too.
    server.flush()
    server.generate(PROMPTS[0], 30, {"rid": "probe-split"}, ignore_eos=True)
    split = next(each for each in records(folder, "probe-split") if each["kind"] == "first draft")
    for state in (resumed, split):
        server.flush()
        name = f"probe-whole-{next(names)}"
        server.generate(tokens[: state["length"]], 1, {"rid": name})
        for part in ("cache", "draft"):
            expected = records(folder, name)[0][part]
            torch.testing.assert_close(state[part], expected, rtol=1e-3, atol=1e-3)


def test_a_request_without_a_draft_leaves_the_batch_that_it_joins_on_its_graphs(switching):
    server, _, folder = switching
    server.flush()
    running = server.stream([5, 6, 7], 900, {"rid": "probe-running"}, ignore_eos=True)
    next(running)
    for prompt in PROMPTS:
        server.generate(prompt, 8, ignore_eos=True)
    running.close()
    server.flush()
    rounds = [each["calls"] for each in records(folder, "probe-running") if each["kind"] == "round"]
    assert any("first_drafts" in calls for calls in rounds)
    for calls in rounds:
        assert calls.get("python", 0) == calls.get("first_drafts", 0)


@pytest.mark.full
@pytest.mark.parametrize("model", MODELS)
def test_at_a_fixed_depth_a_resumed_head_drafts_the_chains_of_one_that_is_always_on(
    tmp_path, model
):
    flags = [*NEXTN, "--speculation", "on", *THRESHOLD, OVERLAP]
    with serve(tmp_path, MODELS[model](tmp_path), *flags, **probed(tmp_path)) as server:
        for name, sampling in {"probe-greedy": {}, "probe-seeded": SAMPLINGS[0]}.items():
            tokens = outlast_two_others(server, name, **sampling)
            assert min(chains(tmp_path, name)) >= 65
            assert_drafts_as_if_always_on(server, tmp_path, name, tokens, **sampling)
        assert set(server.speculation()["rounds_by_depth"]) == {"0", "3"}


@pytest.mark.full
@pytest.mark.parametrize("model", MODELS)
def test_a_server_that_does_not_speculate_gives_the_same_replies(tmp_path, model):
    target, outputs = MODELS[model](tmp_path), []
    for flags in (("--speculation", "off"), NEXTN):
        with serve(tmp_path, target, *flags, OVERLAP, "--chunked-prefill-size", 64, gpus=0) as live:
            replies = [
                live.generate(prompt * 3, 32, ignore_eos=True, **sampling)
                for sampling in ({}, *SAMPLINGS)
                for prompt in PROMPTS[:2]
            ]
            outputs.append([reply["output_ids"] for reply in replies])
            assert (accepted(replies) > 0) == (flags == NEXTN)
            assert replies[-1]["meta_info"]["cached_tokens"] >= 128
    assert outputs[0] == outputs[1]


@pytest.mark.full
def test_a_head_with_no_kv_only_pass_runs_whole_after_each_decode_step_and_says_why(tmp_path):
    """As GLM-5's does with an FP8 cache, which a CPU lacks, and a `flashmla_sparse` prefill."""
    flags = [*NEXTN, "--speculation", "on", *THRESHOLD, OVERLAP, "--enable-return-indexer-topk"]
    with serve(tmp_path, tiny.glm_mtp(tmp_path), *flags, **probed(tmp_path)) as server:
        assert "run the whole drafter, because --enable-return-indexer-topk" in server.log
        tokens = outlast_two_others(server, "probe-warm")
        assert min(chains(tmp_path, "probe-warm")) >= 65
        assert_drafts_as_if_always_on(server, tmp_path, "probe-warm", tokens)
        assert not any("verifies" in r["calls"] for r in records(tmp_path, "probe-warm")[:15])


@pytest.mark.full
def test_sglangs_sparse_backend_plans_the_same_keys_at_every_depth(tmp_path):
    variables = {
        "PYTHONPATH": str(PROBE.with_name("sparse_plans")),
        "TRITON_INTERPRET": "1",
        "SGLANG_OPT_USE_TOPK_V2": "0",  # Its plan is a CUDA kernel.
    }
    flags = [*NEXTN, *THRESHOLD, OVERLAP]
    flags += ["--dsa-prefill-backend", "trtllm", "--dsa-decode-backend", "trtllm"]
    expected = {"EXTEND eager 1", "DECODE graph 1", "DECODE eager 1"}
    expected |= {f"DRAFT graph {depth}" for depth in (2, 3)}
    for mode in ("TARGET_VERIFY", "DRAFT_EXTEND_V2"):
        expected |= {f"{mode} graph {depth + 1}" for depth in (1, 2, 3)}
    with serve(tmp_path, tiny.glm_mtp(tmp_path), *flags, env=variables, gpus=0) as server:
        server.generate(tiny.prompts(9), 4, ignore_eos=True)
        for prompt in tiny.prompts(60, seed=1):
            server.generate(prompt * 2, 24, ignore_eos=True)
            if not (missing := expected - set(re.findall("Planned (.*)", server.log))):
                break
        assert not missing


@pytest.mark.full
def test_the_triton_kernel_writes_a_dense_heads_latent(tmp_path):
    flags = [*NEXTN, "--speculation", "on", *THRESHOLD, OVERLAP, "--kernels", "triton"]
    options = probed(tmp_path, TRITON_INTERPRET="1")
    with serve(tmp_path, tiny.deepseek_mtp(tmp_path), *flags, **options) as server:
        assert "Writing the drafter's K and V with the triton kernels" in server.log
        tokens = outlast_two_others(server, "probe-fused", tokens=24)
        state = next(r for r in records(tmp_path, "probe-fused") if r["kind"] == "first draft")
        server.flush()
        server.generate(tokens[: state["length"]], 1, {"rid": "probe-whole"})
        expected = records(tmp_path, "probe-whole")[0]["cache"]
        torch.testing.assert_close(state["cache"], expected, rtol=1e-3, atol=1e-3)
