"""Every layout, from `serve`'s command line through SGLang's loader to the draft logits."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.preflight import free_port
from sgl_eagle.launch.prepare import prepare
from sgl_eagle.train.model.draft_model import load_drafter
from support import layouts, tiny, training
from support.layout_cases import CASES, Case
from support.layouts import IDS, OUTPUTS, PRODUCERS
from support.reference import Reference
from support.servers import DRAFTER_ALONE, ENVIRONMENT

# Long enough for the prefill to be split, so that the pass for K and V alone is tested too.
PROMPT = list(range(10, 250, 8))


def run_engines(folder, launches):
    """For each name, the engine's reply and its drafter's passes."""
    jobs = []
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in ENVIRONMENT.items():
            patch.setenv(variable, value)
        for name, (target, case) in launches.items():
            path = layouts.write(folder / name, case.config, case.tensors, case.storage)
            flags = [target, "--drafter", path, "--device=cpu", "--port", free_port(), *case.flags]
            flags += [*DRAFTER_ALONE, "--speculative-num-steps=3", "--max-total-tokens=256"]
            flags += ["--cuda-graph-backend-decode=disabled"]  # Each pass is recorded in Python.
            _, server = prepare(parse_options([*map(str, flags), "--skip-tokenizer-init"]))
            files = {kind: str(folder / f"{name}.{kind}") for kind in ("passes", "reply")}
            jobs.append({"arguments": server._arguments, "prompt": PROMPT, **files})
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, Path(tiny.__file__).with_name("engines.py"), folder / "jobs.json"]
    with (folder / "log").open("w") as log:
        subprocess.run(command, env=server._environment, stdout=log, stderr=log, timeout=900)

    def result(name):
        reply = folder / f"{name}.reply"
        assert reply.exists(), (folder / "log").read_text()[-6000:]
        return json.loads(reply.read_text()), torch.load(folder / f"{name}.passes")

    return result


def first_draft(passes):
    return torch.stack([p["logits"] for p in passes if p["logits"] is not None][:3])


def assert_served_as_trained(target, case, reply, passes):
    reference = Reference(target)
    reference.assert_greedy(PROMPT, reply)
    shared = {
        "embed_tokens.weight": reference.model.model.embed_tokens.weight.data,
        "lm_head.weight": reference.model.lm_head.weight.data,
    }
    captured, _ = reference.hidden_states(PROMPT, case.layers)
    network = layouts.Network(shared | case.tensors, **case.trained_with)
    expected = network.draft(captured, [*PROMPT[1:], reply["output_ids"][0]])
    torch.testing.assert_close(first_draft(passes), expected, atol=1e-3, rtol=1e-4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return training.target(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, llama):
    """The folder of a drafter that `train` has taught, with only what every layout can hold."""
    folder = tmp_path_factory.mktemp("trained")
    states = training.write_states(folder / "states", llama)
    start = layouts.write(folder / "start", *layouts.drafter("SpecForge"))
    flags = ["--init", start, "--epochs=4", "--batch-tokens=256", "--learning-rate=0.02"]
    training.run("train", states, "--out", folder / "drafter", *flags)
    before, after = (training.run("eval", path, states) for path in (start, folder / "drafter"))
    assert after["accept_length"] > before["accept_length"] + 0.5
    return folder / "drafter"


@pytest.fixture(scope="module")
def cases(trained):
    drafter = partial(layouts.drafter, trained=load_file(trained / "model.safetensors"))
    return {name: case(drafter) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """The target, and its MLA drafter with the same layers named both ways."""
    target, folder = tiny.deepseek(tmp_path_factory.mktemp("deepseek"))
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    del config["eagle_config"]
    tensors = load_file(folder / "model.safetensors")
    return target, {
        "MLA": Case(config | {"eagle_config": {IDS: [2, 3, 4]}}, tensors),
        "MLA-for-vLLM": Case(
            config | {IDS: [3, 4, 5]},
            {name.replace("layers", "model.layers"): t for name, t in tensors.items()},
        ),
    }


@pytest.fixture(scope="module")
def served(tmp_path_factory, llama, cases, deepseek):
    launches = {name: (llama, case) for name, case in cases.items()}
    launches |= {name: (deepseek[0], case) for name, case in deepseek[1].items()}
    return run_engines(tmp_path_factory.mktemp("layouts"), launches)


@pytest.mark.parametrize("name", CASES)
def test_the_server_drafts_as_the_trainer_did(served, llama, cases, name):
    assert_served_as_trained(llama, cases[name], *served(name))


def assert_drafts_as_in_training(folder, target, reply, passes):
    tokens = [*PROMPT, reply["output_ids"][0]]
    captured, _ = Reference(target).hidden_states(PROMPT, OUTPUTS)
    expected = training.draft(load_drafter(folder, target), captured, tokens)
    torch.testing.assert_close(first_draft(passes), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", PRODUCERS)
def test_one_trained_drafter_gives_the_same_logits_in_each_layout(served, llama, trained, name):
    assert_drafts_as_in_training(trained, llama, *served(name))


@pytest.mark.full
def test_training_scales_rope_as_the_server_does(tmp_path, llama):
    scalings = {
        "linear": {},
        "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "yarn": {},
    }
    launches = {}
    for name, extra in scalings.items():
        config, tensors = layouts.drafter("SpecForge")
        extra |= {} if name == "linear" else {"original_max_position_embeddings": 256}
        config["rope_scaling"] = {"rope_type": name, "factor": 4.0, **extra}
        launches[name] = llama, Case(config, tensors)
    served = run_engines(tmp_path, launches)
    for name in scalings:
        assert_drafts_as_in_training(tmp_path / name, llama, *served(name))


@pytest.mark.parametrize("name", ["MLA", "MLA-for-vLLM"])
def test_deepseek_gives_the_layers_that_llama_would(served, deepseek, name):
    reply, passes = served(name)
    reference = Reference(deepseek[0])
    reference.assert_greedy(PROMPT, reply)
    captured, _ = reference.hidden_states(PROMPT, [2, 3, 4])
    torch.testing.assert_close(passes[0]["states"][:29], captured[:29], atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(first_draft(passes), first_draft(served("MLA")[1]))
