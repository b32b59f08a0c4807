"""Every layout, from `serve`'s command line through SGLang's loader to the draft logits."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig

from sgl_eagle.drafter.target import free_port
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.prepare import prepare
from support import layouts, tiny
from support.layouts import HIDDEN, IDS, OUTPUTS, VOCABULARY, drafter, layer, weights
from support.reference import Reference
from support.servers import ENVIRONMENT

# Long enough for the prefill to be split, so that the pass for K and V alone is tested too.
PROMPT = list(range(10, 250, 8))
# What a spawned scheduler would inherit. A forked one has imported SGLang before it is set.
BEFORE_IMPORT = {
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_NATIVE_MOVE_KV_CACHE": "1",
    "OMP_NUM_THREADS": "1",
}


@dataclass
class Case:
    config: dict
    tensors: dict
    storage: str = "safetensors"
    flags: tuple = ()
    layers: list = field(default_factory=lambda: OUTPUTS)
    trained_with: dict = field(default_factory=dict)


def specforge():
    config, tensors = drafter("SpecForge")
    config |= {"norm_output": True, "tie_word_embeddings": True, "num_hidden_layers": 40}
    del config["draft_vocab_size"]
    return Case(config, tensors, flags=("--speculative-algorithm", "EAGLE"))


def safeailab():
    config, tensors = drafter("SafeAILab")
    return Case(config | {"max_position_embeddings": 16}, tensors, "bin")


def speculators_qwen3():
    config, tensors = drafter("speculators")
    config |= {"norm_before_residual": True, "norm_output": True, "norm_before_fc": True}
    config |= {"embed_requires_grad": True, IDS: [1, 3, 7]}
    config["transformer_layer_config"] |= {
        "model_type": "qwen3",
        "layer_types": ["sliding_attention"],
        "use_sliding_window": True,
        "sliding_window": 12,
    }
    tensors |= layer("layers.0", qk_norm=True)
    tensors |= weights({"input_norm": 3 * HIDDEN, "embed_tokens": (VOCABULARY, HIDDEN)}, 5)
    trained_with = {"normed_residual": True, "feed_normed": True, "window": 12}
    return Case(config, tensors, "sharded", layers=[0, 2, 6], trained_with=trained_with)


def speculators_deep():
    config, tensors = drafter("speculators")
    config["transformer_layer_config"] |= {"num_hidden_layers": 2}
    tensors |= layer("layers.1", first=False) | weights({f"fc_norm.{n}": 64 for n in range(3)}, 5)
    return Case(config | {"fc_norm": True}, tensors)


def specforge_without_head_norm():
    config, tensors = drafter("SpecForge")
    config |= {"norm_output": False, "num_attention_heads": 3, "num_key_value_heads": 1}
    tensors |= layer("midlayer", heads=3, kv_heads=1)
    return Case(config, tensors, trained_with={"head_norm": False})


def modelopt_without_head():
    config, tensors = drafter("ModelOpt")
    config |= {"draft_vocab_size": VOCABULARY, "eagle_config": {IDS: [2, 3, 6]}}
    tensors = {k: v for k, v in tensors.items() if k not in ("lm_head.weight", "d2t", "t2d")}
    return Case(config, tensors, flags=("--drafter-layer-ids", "input"), layers=[1, 2, 5])


CASES = {
    "SpecForge": specforge,
    "SafeAILab": safeailab,
    "speculators-qwen3": speculators_qwen3,
    "ModelOpt": lambda: Case(*drafter("ModelOpt"), "sharded"),
    "AngelSlim": lambda: Case(*drafter("AngelSlim")),
    "speculators": lambda: Case(*drafter("speculators")),
    "speculators-deep": speculators_deep,
    "SpecForge-without-head-norm": specforge_without_head_norm,
    "ModelOpt-without-head": modelopt_without_head,
}


def run_engines(folder, launches):
    """For each name, the engine's reply and its drafter's passes."""
    jobs = []
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in (ENVIRONMENT | BEFORE_IMPORT).items():
            patch.setenv(variable, value)
        for name, (target, case) in launches.items():
            path = layouts.write(folder / name, case.config, case.tensors, case.storage)
            flags = [target, "--drafter", path, "--device=cpu", "--port", free_port(), *case.flags]
            flags += ["--speculation=on", "--speculative-num-steps=3", "--max-total-tokens=256"]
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
    config = LlamaConfig(**tiny.SHAPE | {"num_hidden_layers": 8}, num_key_value_heads=2)
    return tiny._write_target(tmp_path_factory.mktemp("llama"), config)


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
def served(tmp_path_factory, llama, deepseek):
    launches = {name: (llama, case()) for name, case in CASES.items()}
    launches |= {name: (deepseek[0], case) for name, case in deepseek[1].items()}
    return run_engines(tmp_path_factory.mktemp("layouts"), launches)


@pytest.mark.parametrize("name", CASES)
def test_the_server_drafts_as_the_trainer_did(served, llama, name):
    assert_served_as_trained(llama, CASES[name](), *served(name))


@pytest.mark.parametrize("name", ["MLA", "MLA-for-vLLM"])
def test_deepseek_gives_the_layers_that_llama_would(served, deepseek, name):
    reply, passes = served(name)
    reference = Reference(deepseek[0])
    reference.assert_greedy(PROMPT, reply)
    captured, _ = reference.hidden_states(PROMPT, [2, 3, 4])
    torch.testing.assert_close(passes[0]["states"][:29], captured[:29], atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(first_draft(passes), first_draft(served("MLA")[1]))
