"""Other architectures, ranks, kernels and entry points, on tiny generated models."""

import contextlib
import itertools
import json
import re
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgl_eagle.kernels.support.catalog import DRAFTING_KERNELS
from sgl_eagle.launch.preflight import free_port
from support import tiny
from support.reference import Reference
from support.servers import (
    ALL_CORES,
    GRAPHS,
    LOOPBACK,
    OVERLAP,
    accepted,
    at_once,
    launch,
    serve,
    sgl_eagle,
)

PROBE = Path(tiny.__file__).with_name("probe")
LOGPROBS = {"return_logprob": True}
HIDDEN_STATES = {"return_hidden_states": True}
SAMPLINGS = [
    {"temperature": 3.0},
    {"temperature": 4.0, "top_p": 0.8},
    {"temperature": 9.0, "top_k": 3},
    {"temperature": 5.0, "min_p": 0.2},
    {"temperature": 6.0, "top_k": 7, "top_p": 0.7, "min_p": 0.05},
]


def assert_matches_transformers(server, target):
    """Alone and in a batch, greedy and seeded, with drafts accepted along the way."""
    reference, prompts = Reference(target), tiny.prompts(6)
    replies = [server.generate(prompt, 32, LOGPROBS) for prompt in prompts[:2]]
    replies += server.generate(prompts[2:], 32, LOGPROBS)
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.assert_greedy(prompt, reply)
    assert accepted(replies) > 0

    samplings = [{**sampling, "sampling_seed": seed} for seed, sampling in enumerate(SAMPLINGS)]
    calls = [partial(server.generate, prompts[0], 16, ignore_eos=True, **s) for s in samplings]
    replies = [*(call() for call in calls), *at_once(calls)]
    for sampling, reply in zip(samplings * 2, replies, strict=True):
        output = reply["output_ids"]
        assert output == reference.draws(prompts[0], output, **sampling)
    assert accepted(replies) > 0


SLOW_SETUPS = ("llama-no-overlap", "llama-tp2-two-nodes", "llama-tp2-older", "deepseek-older")


@pytest.fixture(
    scope="module",
    params=[
        "llama-tp2",
        "deepseek",
        *(pytest.param(s, marks=pytest.mark.full) for s in SLOW_SETUPS),
    ],
)
def switching(request, tmp_path_factory, tiny_llama):
    """A server that tunes its depth under a threshold, by clocks that differ between ranks."""
    folder, setup = tmp_path_factory.mktemp("switching"), request.param
    ranks = 2 if "tp2" in setup else 1
    target, drafter = tiny_llama if "llama" in setup else tiny.deepseek(folder)
    flags = [target, "--drafter", drafter, "--tp-size", ranks, "--enable-metrics"]
    flags += ["--speculative-disable-batch-threshold", 2]
    options = {"env": {"PYTHONPATH": str(PROBE), "PROBE_FOLDER": str(folder)}, "gpus": 0}
    if "older" in setup:
        options["command"] = request.getfixturevalue("older_sglang").command
    elif "no-overlap" not in setup:
        flags.append(OVERLAP)
    if setup == "deepseek":
        options["env"]["PROBE_HOST_LENGTHS"] = "1"
    with contextlib.ExitStack() as stack:
        others = []
        if "two-nodes" in setup:
            flags += ["--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
            second = serve(folder, *flags, "--node-rank", 1, ready="patched", **options)
            others.append(stack.enter_context(second))
        server = stack.enter_context(serve(folder, *flags, **options))
        for other in others:
            other.wait_for("sgl-eagle is ready as node 1. Send requests to node 0.")
        nodes = [server, *others]
        commands = ["".join(process.cmdline()) for node in nodes for process in node.processes()]
        assert sum("scheduler" in command for command in commands) == ranks
        assert {ip for node in nodes for ip, _ in node.listening()} <= LOOPBACK
        assert (
            "applies penalties and min_new_tokens once a round" in server.log
        ) == server.is_older
        assert server.is_older or "older" not in setup
        assert server.info()["disable_overlap_schedule"] == (OVERLAP not in flags)
        yield server, target, folder


def test_matches_transformers_while_the_depth_tunes_itself(switching):
    server, target, _ = switching
    assert_matches_transformers(server, target)
    # Short replies, since a long one falls into a loop that the drafter never guesses.
    for prompt in tiny.prompts(40, seed=1):
        server.generate(prompt, 8, ignore_eos=True)
    counts = server.speculation()
    assert counts["depth"] > 0  # The first rank's clock decides.
    assert counts["switches"] == server.metric("sgl_eagle:depth_switches_total") > 2
    assert sum(counts["rounds_by_depth"].values()) == server.metric("sgl_eagle:rounds_total")
    for kind in ("proposed", "accepted"):
        by_position = server.metric(f"sgl_eagle:{kind}_by_position_total")
        assert sum(counts[f"{kind}_by_position"]) == by_position > 0
        assert server.metric(f"sgl_eagle:{kind}_drafts_total") == by_position
    assert server.metric("sgl_eagle:depth") == counts["depth"]
    assert "depth is now" not in server.log


def test_requests_without_a_seed_get_their_own(switching):
    server, _, _ = switching
    replies = server.generate([[5, 6, 7]] * 2, 24, temperature=9.0, ignore_eos=True)
    replies += server.generate([5, 6, 7], 24, temperature=9.0, ignore_eos=True, n=2)
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 4


def records(folder, name):
    return [torch.load(file) for file in sorted(folder.glob(f"{name}.*.pt"))]


def test_the_drafter_resumes_as_if_it_had_never_stopped(switching):
    server, _, folder = switching
    passes, names = partial(records, folder), itertools.count()

    def by_the_whole_drafter(tokens):
        server.flush()
        name = f"probe-whole-{next(names)}"
        server.generate(tokens, 1, {"rid": name})
        return passes(name)[0]

    # The other two end early, which takes the batch below the threshold.
    prompts = [[3 + (n * step) % 250 for n in range(50)] for step in (7, 11, 13)]
    sampling = [{"temperature": 0, "max_new_tokens": n, "ignore_eos": True} for n in (80, 30, 30)]
    body = {"input_ids": prompts, "sampling_params": sampling, "rid": ["probe", "b", "c"]}
    tokens = prompts[0] + server.post("/generate", body).json()[0]["output_ids"]
    states = passes("probe")
    assert sum(each["kind"] == "round" and not each["depth"] for each in states) >= 10
    resumed = next(each for each in states if each["kind"] == "first draft")
    assert resumed["length"] >= 60

    # A long prompt's first draft waits for its first drafted round too.
    server.flush()
    server.generate(prompts[0], 30, {"rid": "probe-split"}, ignore_eos=True)
    split = next(each for each in passes("probe-split") if each["kind"] == "first draft")
    for state, parts in [
        (states[0], ["cache"]),
        *((s, ["cache", "draft"]) for s in (resumed, split)),
    ]:
        expected = by_the_whole_drafter(tokens[: state["length"]])
        for part in parts:
            torch.testing.assert_close(state[part], expected[part], rtol=1e-3, atol=1e-3)
    assert "run the whole drafter" not in server.log

    # A request that arrives while the server is not drafting.
    server.flush()
    streams = [server.stream([5, 6, 7 + n], 900, ignore_eos=True) for n in range(3)]
    for stream in (*streams, *streams):
        next(stream)
    reply = server.generate(prompts[0], 8, {"rid": "probe-late"}, ignore_eos=True)
    for stream in streams:
        stream.close()
    assert reply["output_ids"] == tokens[50:58]
    last = passes("probe-late")[-1]
    expected = by_the_whole_drafter(tokens[: last["length"]])
    torch.testing.assert_close(last["cache"], expected["cache"], rtol=1e-3, atol=1e-3)


def test_an_undrafted_round_is_a_decode_step_that_waits_for_no_length(switching):
    server, _, folder = switching
    lone = server.stream([5, 6, 7], 600, {"rid": "probe-off"}, ignore_eos=True)
    for _ in range(10):
        next(lone)
    server.generate([[8, 9], [10, 11]], 20, ignore_eos=True)
    lone.close()
    server.flush()
    rounds = [each for each in records(folder, "probe-off") if each["kind"] == "round"]
    undrafted = [(a, b["calls"]) for a, b in itertools.pairwise(rounds) if not b["depth"]]
    assert len(undrafted) >= 15
    for before, calls in undrafted:
        assert "drafter_plans" not in calls
        assert ("verifies" in calls) == server.is_older
        assert before["depth"] or "waits" not in calls
    if not server.info()["disable_overlap_schedule"]:
        assert any("waits" in calls for _, calls in undrafted)  # So the probe would see one.


def test_every_round_is_replayed_without_the_models_python(switching):
    server, target, folder = switching
    if server.is_older:
        pytest.skip("a CPU captures no graphs on SGLang 0.5.23")
    reference, prompts = Reference(target), tiny.prompts(9, seed=2)

    def generate(count):
        names = ["probe-negated", *map(str, range(1, count))]
        return server.generate(prompts[:count], 12, {"rid": names}, ignore_eos=True)[0]

    # The planted sign is baked into the graphs, both at a depth and, with padding, at none.
    for count in (1, 2, 3):
        reference.assert_greedy(prompts[0], generate(count))
    rounds = [each for each in records(folder, "probe-negated") if each["kind"] == "round"]
    assert {each["depth"] > 0 for each in rounds} == {False, True}
    for each in rounds:
        assert each["calls"].get("python", 0) == each["calls"].get("first_drafts", 0)
    with pytest.raises(AssertionError, match="below the best"):  # This batch fits no graph.
        reference.assert_greedy(prompts[0], generate(9))


@pytest.mark.full
def test_a_host_read_in_the_model_stops_the_start(tmp_path, tiny_llama):
    target, drafter = tiny_llama
    planted = {"PYTHONPATH": str(PROBE), "PROBE_HOST_READ": "1"}
    result = sgl_eagle("serve", target, "--drafter", drafter, "--port", free_port(), env=planted)
    assert result.returncode == 1
    assert "_local_scalar_dense.default reads a tensor on the host" in result.stderr


@pytest.mark.full
def test_a_drafter_with_two_layers_runs_whole_after_each_decode_step(tmp_path, tiny_llama):
    target, drafter = tiny_llama
    deeper = shutil.copytree(drafter, tmp_path / "deeper")
    tensors = load_file(deeper / "model.safetensors")
    second = {
        name.replace("midlayer", "layers.1"): tensor[..., : tiny.HIDDEN].clone()
        if "self_attn" in name
        else tensor.clone()
        for name, tensor in tensors.items()
        if "midlayer" in name and "hidden_norm" not in name
    }
    save_file(tensors | second, deeper / "model.safetensors")
    config = json.loads((deeper / "config.json").read_text()) | {"num_hidden_layers": 2}
    (deeper / "config.json").write_text(json.dumps(config))
    flags = ["--speculation=on", "--speculative-disable-batch-threshold", 2, OVERLAP]
    with serve(tmp_path, target, "--drafter", deeper, *flags) as server:
        assert_matches_transformers(server, target)
        assert server.speculation()["rounds_by_depth"]["0"] > 0
        assert "run the whole drafter, because it has more than one layer" in server.log


@pytest.mark.full
@pytest.mark.parametrize("copies", ["on", "off"])
def test_a_useless_drafter_is_named_once_and_dropped(tmp_path, tiny_llama, copies):
    target, drafter = tiny_llama
    useless = shutil.copytree(drafter, tmp_path / "useless")
    tensors = load_file(useless / "model.safetensors")
    tensors["d2t"] += 100  # None of these tokens ever scores well.
    save_file(tensors, useless / "model.safetensors")
    with serve(tmp_path, target, "--drafter", useless, f"--copy-drafts={copies}") as server:
        for _ in range(3):
            replies = server.generate(tiny.prompts(32), 60, ignore_eos=True)
        assert (accepted(replies) > 0) == (copies == "on")
        rounds = server.speculation()["rounds_by_depth"]
        assert copies == "on" or rounds["0"] > 0.7 * sum(rounds.values())
        assert server.log.count("Run: sgl-eagle drafter check") == 1
        report = json.loads(sgl_eagle("check", server.url, "--max-tokens=16", "--json").stdout)
        assert report["checks"]["speculation"]["status"] == "warn"


@pytest.mark.full
def test_deepseek_v3_with_a_tree_at_tp_2(tmp_path):
    target, drafter = tiny.deepseek(tmp_path)
    flags = ["--speculative-eagle-topk", 2, "--tp", 2, OVERLAP]
    with serve(tmp_path, target, "--drafter", drafter, *flags, gpus=2) as server:
        assert_matches_transformers(server, target)


def test_the_triton_kernels_give_the_torch_paths_tokens(tmp_path, tiny_llama):
    """The reference draws with the torch sampler. The interpreter is slow, so replies are short."""
    target, drafter = tiny_llama
    flags = ["--drafter", drafter, "--kernels", "triton", "--speculative-eagle-topk", 2]
    flags += ["--speculative-num-steps", 2, "--speculative-num-draft-tokens", 4, OVERLAP]
    watched = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(PROBE.with_name("launches"))}
    with serve(tmp_path, target, *flags, env=watched, gpus=0) as server:
        reference, started = Reference(target), len(server.log)
        prompt = [3 + n * 7 % 250 for n in range(40)]  # long enough for a K/V-only pass
        replies = [server.generate(prompt, 16, LOGPROBS)]
        reference.assert_greedy(prompt, replies[0])
        samplings = [{**each, "sampling_seed": seed} for seed, each in enumerate(SAMPLINGS)]
        replies += at_once(
            [partial(server.generate, prompt, 9, ignore_eos=True, **s) for s in samplings]
        )
        for sampling, reply in zip(samplings, replies[1:], strict=True):
            assert reply["output_ids"] == reference.draws(prompt, reply["output_ids"], **sampling)
        assert accepted(replies[:1]) > 0 < accepted(replies[1:])

        launched = set(re.findall(r"Launched (\w+)_kernel", server.log[started:]))
        assert launched == {
            "scan",
            "draw",
            "settle",
            "accept",
            "draft_pick",
            "norm_concat",
            "rope_store",
        }
        names = ", ".join(kernel.name for kernel in DRAFTING_KERNELS)
        assert f"Triton kernels, which match their references here: {names}." in server.log
        assert "fixed depth: it cannot tune itself with draft trees" in server.log


def test_the_stock_worker_serves_and_owns_up_to_being_greedy(tmp_path, tiny_llama):
    target, drafter = tiny_llama
    with serve(tmp_path, target, "--drafter", drafter, "--worker", "stock", gpus=0) as server:
        reference, prompts = Reference(target), tiny.prompts(4)
        replies = server.generate(prompts, 32)
        for prompt, reply in zip(prompts, replies, strict=True):
            reference.assert_greedy(prompt, reply)
        assert accepted(replies) > 0
        assert "stock worker verifies greedily" in server.log
        hot = server.generate(prompts[0], 16, temperature=50.0, sampling_seed=1, ignore_eos=True)
        assert set(hot["output_ids"][1:]) <= set(tiny.LIVELY)


@pytest.fixture(scope="module")
def launcher(tmp_path_factory, tiny_llama):
    """SGLang's own launcher, at a depth that its adaptive table lacks, and short of memory."""
    target, drafter = tiny_llama
    tree = sgl_eagle("patch", "apply").stdout.splitlines()[-1]
    command = [
        *(sys.executable, "-m", "sglang.launch_server", "--model-path", target),
        *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", drafter),
        *("--speculative-num-steps", 4, "--speculative-disable-batch-threshold", 3),
        *("--eagle-speculation", "on", OVERLAP, *GRAPHS),
        *("--page-size", 16, "--chunked-prefill-size", 64, "--enable-return-hidden-states"),
        *("--max-total-tokens", 600, "--schedule-conservativeness", 0.1),
    ]
    folder = tmp_path_factory.mktemp("launcher")
    with launch(
        folder, command, env={"PYTHONPATH": tree, **ALL_CORES}, ready="fired up", gpus=1
    ) as server:
        yield server


def test_sglangs_own_launcher_serves_from_the_patched_tree(launcher, tiny_llama):
    assert ("Running on the CPU" in launcher.log) != launcher.on_cuda
    assert_matches_transformers(launcher, tiny_llama[0])


def test_drafts_at_the_depth_given(launcher):
    stats = launcher.generate([5, 6, 7], 20)["meta_info"]
    assert stats["spec_num_proposed_drafts"] == 4 * stats["spec_verify_ct"]


def test_chunked_prefill_and_prefix_hits(launcher, tiny_llama):
    reference = Reference(tiny_llama[0])
    shared = [3 + n * 7 % 250 for n in range(150)]
    for prompt in (shared, [*shared, 9, 10]):
        reply = launcher.generate(prompt, 24, LOGPROBS)
        reference.assert_greedy(prompt, reply)
    assert reply["meta_info"]["cached_tokens"] >= 144


def assert_one_hidden_state_per_token(reference, prompt, reply):
    prefill, *decoded = reply["meta_info"]["hidden_states"]
    layers, _ = reference.hidden_states(prompt + reply["output_ids"][:-1], tiny.LAYERS)
    assert len(prefill) == len(prompt)
    torch.testing.assert_close(torch.tensor(prefill + decoded), layers, rtol=1e-3, atol=1e-2)


def test_hidden_states_survive_chunking_and_a_cached_prefix(launcher, tiny_llama):
    reference, prompt = Reference(tiny_llama[0]), [3 + n * 11 % 250 for n in range(121)]
    for _ in range(2):
        reply = launcher.generate(prompt, 8, HIDDEN_STATES)
        assert_one_hidden_state_per_token(reference, prompt, reply)


def test_retraction(launcher, tiny_llama):
    def arrive(delay, prompt):
        time.sleep(delay)
        return launcher.generate(prompt, 200, HIDDEN_STATES)

    reference, prompts = Reference(tiny_llama[0]), tiny.prompts(8, seed=1)
    replies = at_once([partial(arrive, 0.05 * n, p) for n, p in enumerate(prompts)])
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.assert_greedy(prompt, reply)
        assert_one_hidden_state_per_token(reference, prompt, reply)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
