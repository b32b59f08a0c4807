"""The drafter's kernels and its noise in a running engine, against the torch path."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.preflight import free_port
from sgl_eagle.launch.prepare import prepare
from support import layouts, tiny
from support.servers import ENVIRONMENT, GRAPHS, OVERLAP, accepted

BEFORE_IMPORT = {
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_NATIVE_MOVE_KV_CACHE": "1",
    "TRITON_INTERPRET": "1",
}
ALL_KERNELS = ["draft_pick", "norm_concat", "rope_store"]
# Three requests go undrafted until the last one ends. Their prefill is long enough to be split.
THRESHOLD = ["--speculative-disable-batch-threshold=2"]
TREE = ["--speculative-eagle-topk=2"]
PROMPTS = [[3 + (n * step) % 250 for n in range(27)] for step in (7, 11, 13)]
MIXED = [
    {"temperature": 0, "max_new_tokens": 14},
    {"temperature": 3.0, "top_p": 0.9, "sampling_seed": -5 % (1 << 63), "max_new_tokens": 18},
    {"temperature": 0.7, "top_k": 3, "min_p": 0.01, "sampling_seed": 1, "max_new_tokens": 5},
]
# A target with no opinion, held to the tokens that the drafter knows. The second has no seed.
ONLY_NOISE = [
    {"temperature": 0.7, "logit_bias": dict.fromkeys(map(str, tiny.LIVELY), 90), **rest}
    for rest in (
        {"max_new_tokens": 17, "sampling_seed": 1 << 62 | 1 << 31},
        {"max_new_tokens": 17},
        {"max_new_tokens": 9, "sampling_seed": 3},
    )
]
# The fused K/V pass of both kinds of drafter is in `make test`.
QUICK = [(name, kernels) for name in ("llama", "deepseek") for kernels in ("torch", "triton")]
COMPARED = [
    "llama",
    "deepseek",
    *(pytest.param(name, marks=pytest.mark.full) for name in ("tree", "tp2", "qwen3", "uncovered")),
]


def edited(folder, copy, edit=lambda name, tensor: tensor, **config):
    shutil.copytree(folder, copy)
    tensors = load_file(copy / "model.safetensors")
    tensors = {name: edit(name, tensor) for name, tensor in tensors.items()}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    file = copy / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return copy


def unsure(name, tensor):
    """Norms that differ from each other, and logits so close that the noise often decides."""
    if "norm" in name:
        return 0.5 + torch.rand_like(tensor)
    return 0.1 * tensor if "lm_head" in name else tensor


def headless(name, tensor):
    return 0 * tensor if "lm_head" in name else tensor


def qwen3_drafter(folder):
    """It norms its heads and, as a whole, the target's layers."""
    config, tensors = layouts.drafter("speculators")
    config |= {"norm_before_fc": True, layouts.IDS: [1, 3, 4]}
    config["transformer_layer_config"] |= {"model_type": "qwen3"}
    tensors |= layouts.layer("layers.0", qk_norm=True)
    tensors |= layouts.weights({"input_norm": 3 * layouts.HIDDEN}, 5)
    return layouts.write(folder, config, tensors, "safetensors")


def launches(folder, target, drafter):
    """For each engine: its target, its drafter, more flags and its requests' sampling."""
    torch.manual_seed(0)
    mla_target, mla_drafter = tiny.deepseek(folder)
    llama = (target, edited(drafter, folder / "unsure", unsure))
    linear = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    flat = [edited(f, folder / f"flat-{f.name}", headless) for f in (target, drafter)]
    setups = {
        "llama": (*llama, THRESHOLD, MIXED),
        "tree": (*llama, TREE, MIXED),
        "tp2": (*llama, [*THRESHOLD, "--tp-size=2"], MIXED),
        "deepseek": (mla_target, edited(mla_drafter, folder / "mla", unsure), THRESHOLD, MIXED),
        "qwen3": (target, qwen3_drafter(folder / "qwen3"), THRESHOLD, MIXED),
        "uncovered": (target, edited(llama[1], folder / "linear", **linear), THRESHOLD, MIXED),
        "flat": (*flat, [], ONLY_NOISE),
    }
    engines = {(name, kernels): setups[name] for name in setups for kernels in ("torch", "triton")}
    return engines | {
        ("llama", "torch", "unpacked"): setups["llama"],
        ("deepseek", "triton", "unpacked"): setups["deepseek"],
        ("flat", "torch", "silent"): setups["flat"],
    }


def run_engines(folder, engines):
    jobs = []
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in (ENVIRONMENT | BEFORE_IMPORT).items():
            patch.setenv(variable, value)
        for key, (target, drafter, flags, samplings) in engines.items():
            flags = [target, "--drafter", drafter, f"--kernels={key[1]}", *flags]
            flags += ["--speculation=on", "--max-total-tokens=512", "--skip-tokenizer-init"]
            flags += [f"--port={free_port()}", OVERLAP, *GRAPHS]
            plan, server = prepare(parse_options([*map(str, flags)]))
            samplings = [sampling | {"ignore_eos": True} for sampling in samplings]
            noise = {"SGL_EAGLE_DRAFT_NOISE": "0" if "silent" in key else ""}
            jobs.append(
                {
                    "arguments": server._arguments,
                    "environment": {**plan.environment, **noise},
                    "packed": "unpacked" not in key,
                    "request": {
                        "input_ids": PROMPTS,
                        "sampling_params": samplings,
                        "rid": [*"abc"],
                    },
                    **{kind: str(folder / "-".join([*key, kind])) for kind in ("seen", "replies")},
                }
            )
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, Path(tiny.__file__).with_name("drafting.py"), folder / "jobs.json"]
    with (folder / "log").open("a") as log:
        subprocess.run(command, env=server._environment, stdout=log, stderr=log, timeout=1800)


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny_llama):
    """The replies of an engine, and what was seen inside it."""
    folder = tmp_path_factory.mktemp("drafting")
    engines = launches(folder, *tiny_llama)

    @functools.cache
    def run_group(quick):
        run_engines(folder, {key: each for key, each in engines.items() if (key in QUICK) == quick})

    def result(*key):
        run_group(key in QUICK)
        log, replies = (folder / "log").read_text(), folder / "-".join([*key, "replies"])
        assert replies.exists(), log[-6000:]
        seen = torch.load(folder / "-".join([*key, "seen"]))
        return seen | {"replies": json.loads(replies.read_text()), "log": log}

    return result


def assert_same_drafter(found, expected):
    outputs = [[reply["output_ids"] for reply in run["replies"]] for run in (found, expected)]
    assert outputs[0] == outputs[1]
    for part in ("drafts", "caches"):
        shared = found[part].keys() & expected[part].keys()
        assert len(shared) >= 6
        pair = [{key: run[part][key] for key in shared} for run in (found, expected)]
        torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", COMPARED)
def test_the_kernels_give_the_torch_paths_drafts_and_cache(ran, name):
    found, expected = ran(name, "triton"), ran(name, "torch")
    assert_same_drafter(found, expected)
    assert found["launched"] == (["draft_pick"] if name == "uncovered" else ALL_KERNELS)
    assert expected["launched"] == []
    assert (found["kv_only_rounds"] > 0) == (name != "tree")


@pytest.mark.full
def test_the_log_says_why_a_drafter_is_not_covered(ran):
    assert "because its RoPE is a LinearScaling" in ran("uncovered", "triton")["log"]


@pytest.mark.full
@pytest.mark.parametrize(("name", "kernels"), [("llama", "torch"), ("deepseek", "triton")])
def test_plain_weights_as_on_a_gpu_give_the_same_cache(ran, name, kernels):
    assert_same_drafter(ran(name, kernels, "unpacked"), ran(name, "torch"))


@pytest.mark.full
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_where_only_the_noise_decides_every_draft_is_accepted(ran, kernels):
    """So the seed, the position and the token ids are the target's, at every step of a round."""
    for reply in ran("flat", kernels)["replies"]:
        assert len(set(reply["output_ids"])) > 1
        assert reply["meta_info"]["spec_verify_ct"] == (len(reply["output_ids"]) - 1) / 4


@pytest.mark.full
def test_without_the_noise_the_output_is_the_same_and_takes_longer(ran):
    shared, silent = ran("flat", "torch")["replies"], ran("flat", "torch", "silent")["replies"]
    assert [r["output_ids"] for r in silent[::2]] == [r["output_ids"] for r in shared[::2]]
    assert accepted(silent[::2]) < accepted(shared[::2])
