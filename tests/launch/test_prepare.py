"""What a start refuses, and what it advises, before any weights are asked for."""

import fnmatch
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from sgl_eagle.cli import dry_run
from sgl_eagle.cli.main import main
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.launch import nodes, preflight, prepare
from sgl_eagle.launch.hardware import GB, Hardware
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.preflight import free_port
from support.large_models import CONFIGS, DRAFTER_KINDS, TARGETS, write_configs
from support.layouts import TARGET, drafter, weights, write

CPU = Hardware(free_memory=16 * GB)
B200S = nodes.named_node("b200x8", CPU, dry_run=True)


class Hub:
    """The hub's client, over folders: the id `org/NAME` is the folder NAME."""

    def __init__(self, root):
        self.repositories, self.cache = root / "hub", root / "downloads"
        self.repositories.mkdir()
        write_configs(self.repositories)
        self.asked_for_weights = []

    def snapshot_download(self, name, allow_patterns, **_):
        if fnmatch.filter(allow_patterns, "*.safetensors"):
            self.asked_for_weights.append(name)
        folder = self.cache / f"models--{name.replace('/', '--')}" / "snapshots" / ("a" * 40)
        folder.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in (self.repositories / Path(name).name).glob(pattern):
                shutil.copy(file, folder)
        return str(folder)

    def hf_hub_download(self, name, filename, **_):
        return f"{self.snapshot_download(name, [filename])}/{filename}"

    def publish(self, name, config, index=None):
        (folder := self.repositories / name).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        if index:
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for function in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, function, getattr(hub, function))
    for module in (prepare, dry_run):  # SGLang's parser takes seconds to import.
        monkeypatch.setattr(module, "try_flags", lambda *_: None)
    return hub


@pytest.fixture
def machine(monkeypatch):
    def use(hardware):
        monkeypatch.setattr(nodes, "detect_hardware", lambda: hardware)

    use(B200S)
    return use


@pytest.fixture
def refusal(hub, machine, capsys):
    """The error of a command line. A dry run and a real start must give the same one."""

    def run(line, status=1):
        messages = set()
        for mode in ("--dry-run", f"--port={free_port()}"):
            assert main(["serve", *line.split(), mode]) == status
            messages.add(capsys.readouterr().err.partition("error: ")[2])
        assert hub.asked_for_weights == []
        (message,) = messages
        return message

    return run


@pytest.fixture
def remarks(hub, machine, capsys):
    """What a dry run says on one topic."""

    def run(line, topic):
        assert main(["serve", *line.split(), "--dry-run", "--json"]) == 0
        found = json.loads(capsys.readouterr().out)["remarks"]
        assert hub.asked_for_weights == []
        return " ".join(remark["text"] for remark in found if remark["topic"] == topic)

    return run


def start(line):
    return prepare.prepare(parse_options([*line.split(), f"--port={free_port()}"]))[1]


@pytest.mark.parametrize("kind", DRAFTER_KINDS)
def test_kimis_drafter_is_refused_on_glm(refusal, kind):
    message = refusal(f"org/glm --drafter org/kimi-{kind}")
    assert "hidden size of 7168, and the target's is 6144" in message
    assert "vocabulary of 163840 tokens, and the target has 154880" in message


@pytest.mark.parametrize("algorithm", ["EAGLE3", "EAGLE", "NEXTN"])
def test_layers_that_the_target_lacks_are_refused(hub, refusal, algorithm):
    hub.publish("shallow", CONFIGS["qwen-235b"] | {"num_hidden_layers": 36})
    line = f"org/shallow --drafter org/qwen-235b-mla-drafter --speculative-algorithm {algorithm}"
    assert "layer id 46, 90 is outside the target's 36 layers" in refusal(line)


def test_the_built_in_drafter_is_refused_on_another_model(refusal):
    assert "trained for SmolLM2" in refusal("org/qwen-32b --drafter builtin")


@pytest.mark.parametrize("kind", DRAFTER_KINDS)
@pytest.mark.parametrize("target", TARGETS)
def test_each_targets_own_drafters_pass(remarks, target, kind):
    assert "drafter" not in remarks(f"org/{target} --drafter org/{target}-{kind}", "warning")


def test_a_model_too_large_for_the_cpu_is_refused(hub, machine, refusal, remarks):
    machine(CPU)
    assert "too little memory: org/qwen-32b" in refusal("org/qwen-32b")
    hub.publish("indexed", TARGET, {"metadata": {"total_size": 8 * GB}})
    assert "needs at least 19.0 GB on a CPU" in refusal("org/indexed")
    assert "CPU" in remarks("org/indexed --dtype bfloat16", "device")


def test_an_estimate_near_the_limit_refuses_nothing(machine, remarks):
    machine(replace(CPU, free_memory=60 * GB))
    assert "CPU" in remarks("org/qwen-32b --dtype bfloat16", "device")


@pytest.mark.parametrize(
    ("line", "each"),
    [
        ("org/kimi --drafter org/kimi-mla-drafter --tp-size 2", "On 2 GPUs that is 277.7 GiB each"),
        ("org/glm --tp-size 1", "On 1 GPU that is 4"),
        ("org/qwen-235b --tp 2", "Raise --tp-size, as this machine has 8 GPUs"),
    ],
)
def test_weights_that_cannot_fit_the_gpus_are_refused(refusal, line, each):
    message = refusal(line)
    assert message.startswith("too little GPU memory") and each in message


def test_the_index_gives_the_size_of_packed_weights(hub, refusal, remarks):
    def publish(name, model, gigabytes):
        hub.publish(name, CONFIGS[model], {"metadata": {"total_size": gigabytes * GB}})
        return f"org/{name} --tp-size 2"

    assert "take about 409.8 GiB" in refusal(publish("packed", "glm", 440))
    # Just over the GPUs' memory, which an index may overstate by that much.
    assert "little or no KV cache" in remarks(publish("tight", "qwen-32b", 390), "warning")
    # This quantised checkpoint kept the index of its original.
    assert "little or no KV cache" in remarks(publish("stale", "qwen-235b-fp8", 470), "warning")


@pytest.mark.parametrize(
    "flags",
    ["--cpu-offload-gb 200", "--quantization fp8", '--json-model-override-args {"a":1}'],
)
def test_weights_of_unknown_size_are_neither_planned_nor_refused(remarks, flags):
    assert remarks(f"org/qwen-235b --tp-size 2 {flags}", "memory").startswith("no plan, because")


def test_a_real_start_prints_the_plan_once_and_before_the_download(hub, machine, capsys):
    with pytest.raises(SglEagleError, match="has no weights"):
        start("org/kimi")
    assert "KV cache" in (error := capsys.readouterr().err) and error.count("on each GPU") == 1


def test_a_good_pair_is_downloaded_drafter_first(hub, machine, capsys):
    write(hub.repositories / "target", TARGET, weights({"norm": 64}, 0))
    write(hub.repositories / "drafter", *drafter("SpecForge"))
    start("org/target --drafter org/drafter")
    assert hub.asked_for_weights == ["org/drafter", "org/target"]
    assert capsys.readouterr().err.count("profile:") == 1


def test_faulty_tensors_are_refused_before_the_targets_download(hub, machine, capsys):
    config, tensors = drafter("SpecForge")
    del tensors["norm.weight"]
    hub.publish("target", TARGET)
    write(hub.repositories / "drafter", config, tensors)
    assert main(["serve", "org/target", "--drafter=org/drafter", f"--port={free_port()}"]) == 1
    assert "missing tensors: norm.weight" in capsys.readouterr().err
    assert hub.asked_for_weights == ["org/drafter"]


def test_the_profile_follows_what_only_the_tensors_tell(hub, machine):
    write(hub.repositories / "target", TARGET | {"kv_lora_rank": 8}, weights({"norm": 64}, 0))
    write(hub.repositories / "drafter", *drafter("SafeAILab"))
    arguments = start("org/target --drafter org/drafter --speculative-algorithm EAGLE")._arguments
    assert "--speculative-algorithm=EAGLE3" in arguments
    assert "--speculative-draft-attention-backend=flashinfer" in arguments


def node(name, driver, cuda):
    return replace(nodes.named_node(name, CPU, dry_run=True), driver=driver, driver_cuda=cuda)


@pytest.mark.parametrize(
    ("hardware", "torch", "expected"),
    [
        (node("h200x8", "570.133.20", (12, 8)), (13, 0), "driver to 580 or newer"),
        (node("h200x8", "470.256.02", (11, 4)), (12, 8), "driver to 525 or newer"),
        (node("b200x8", "550.54.15", (12, 4)), (12, 8), "driver to 570 or newer"),
        (node("b200x8", "580.95.05", (13, 0)), (14, 0), "driver to one for CUDA 14"),
        (node("b200x8", "580.95.05", (13, 0)), (12, 6), "Blackwell needs CUDA 12.8"),
    ],
)
def test_a_driver_or_torch_that_is_too_old(
    machine, refusal, monkeypatch, hardware, torch, expected
):
    machine(hardware)
    monkeypatch.setattr(preflight, "torch_cuda", lambda: torch)
    message = refusal("org/glm")
    assert expected in message
    assert hardware.driver in message


@pytest.mark.parametrize(
    ("hardware", "torch", "flags"),
    [
        (node("h200x8", "535.183.06", (12, 2)), (12, 8), ""),  # Minor-version compatibility.
        (node("b200x8", "580.95.05", (13, 0)), (13, 2), ""),
        (node("b200x8", "570.133.20", (13, 0)), (13, 0), ""),  # Forward compatibility.
        (node("b200x8", "580.95.05", (13, 0)), (12, 8), ""),
        (node("h100", "470.256.02", (11, 4)), (13, 0), "--hardware b200x8"),
        (node("h100", "470.256.02", (11, 4)), (13, 0), "--device cpu"),
    ],
)
def test_a_driver_that_works_or_is_not_used(
    hub, machine, remarks, monkeypatch, hardware, torch, flags
):
    machine(hardware)
    monkeypatch.setattr(preflight, "torch_cuda", lambda: torch)
    hub.publish("target", TARGET)
    assert remarks(f"org/target {flags}", "warning") == ""


def test_without_cuda_in_torch_a_dry_run_takes_sglangs(hub, machine, monkeypatch, capsys):
    machine(node("b200x8", "570.133.20", (12, 8)))
    monkeypatch.setattr(preflight, "torch_cuda", lambda: None)
    assert main(["serve", "org/glm", "--dry-run", "--hardware=b200x8"]) == 1
    assert "driver to 580 or newer" in capsys.readouterr().err
    with pytest.raises(SglEagleError, match="torch has no CUDA"):
        start("org/glm")


def test_an_idle_compatibility_library_is_pointed_out(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "_COMPAT", tmp_path)
    old = node("h200x8", "570.133.20", (12, 8))
    assert "install cuda-compat" in preflight.driver_fix(old, (13, 0))
    (tmp_path / "libcuda.so.1").touch()
    assert f"GPU, put {tmp_path} first" in preflight.driver_fix(old, (13, 0))


def test_a_published_drafter_for_a_model_as_wide_is_refused(hub, refusal):
    hub.publish("Qwen3-14B_eagle3", CONFIGS["qwen-32b-llama-drafter"])
    message = refusal("org/qwen-32b --drafter AngelSlim/Qwen3-14B_eagle3")
    assert "trained for Qwen/Qwen3-14B, which has 40 layers, and the target has 64" in message
    assert "--drafter RedHatAI/Qwen3-32B-speculator.eagle3" in message


@pytest.mark.parametrize(
    ("name", "warned"),
    [("Kimi-K2.5", False), ("Kimi-K2.5-NVFP4", False), ("tuned", False), ("Kimi-K2.6", True)],
)
def test_a_drafter_serves_its_targets_relatives(hub, remarks, name, warned):
    hub.publish(name, CONFIGS["kimi"])
    hub.publish("kimi-k2.5-eagle3-mla", CONFIGS["kimi-mla-drafter"])
    warnings = remarks(f"org/{name} --drafter lightseekorg/kimi-k2.5-eagle3-mla", "warning")
    assert ("trained for moonshotai/Kimi-K2.5" in warnings) == warned


def test_a_drafter_is_suggested_and_not_downloaded(hub, machine, capsys):
    write(hub.repositories / "Kimi-K2.6", CONFIGS["kimi"], weights({"norm": 64}, 0))
    arguments = start("moonshotai/Kimi-K2.6")._arguments
    assert "--drafter lightseekorg/kimi-k2.6-eagle3-mla" in capsys.readouterr().err
    assert [folder.name for folder in hub.cache.iterdir()] == ["models--moonshotai--Kimi-K2.6"]
    assert not any("speculative" in word for word in arguments)


def test_a_models_own_head_is_pointed_out(hub, remarks, refusal):
    for model in ("org/glm", hub.repositories / "glm"):
        said = remarks(f"{model}", "speculation")
        assert "--speculative-algorithm NEXTN" in said
        assert "want of a drafter" not in said and "--drafter copy" in said
    for flag in ("--speculation auto", "--speculation on", "--speculative-algorithm EAGLE3"):
        assert "--speculative-algorithm NEXTN" in refusal(f"org/glm {flag}", status=2)
    assert remarks("org/glm --speculation off", "speculation") == "off"
    assert "MTP" not in remarks("org/glm --speculative-algorithm NEXTN", "warning")


def test_a_head_that_is_not_there_is_not_advised(hub, remarks, refusal):
    hub.publish("stripped", CONFIGS["glm"], {"weight_map": {"model.layers.77.a": "a"}})
    for model in ("org/stripped", "org/kimi"):
        assert "NEXTN" not in remarks(model, "speculation")
        assert "--drafter" in refusal(f"{model} --speculation auto", status=2)
        assert "show none" in remarks(f"{model} --speculative-algorithm NEXTN", "warning")


WITH_DRAFTER = "org/qwen-32b --drafter org/qwen-32b-llama-drafter"


@pytest.mark.parametrize(
    ("flags", "obstacle"),
    [
        ("--speculative-eagle-topk 2", "draft trees"),
        ("--worker stock", "--worker stock"),
        ("--enable-multi-layer-eagle", "--enable-multi-layer-eagle"),
        ("--pp-size 2", "pipeline parallelism"),
        ("--kernels torch", "--kernels torch on a GPU"),
    ],
)
def test_copy_drafts_give_way_unless_they_were_asked_for(remarks, refusal, flags, obstacle):
    line = f"{WITH_DRAFTER} {flags}"
    assert remarks(line, "copy drafts").startswith(f"off, because of {obstacle}")
    assert f"on does not work with {obstacle}" in refusal(f"{line} --copy-drafts on", status=2)
    alone = refusal(f"org/qwen-32b --drafter copy {flags}", status=2)
    assert f"--drafter copy does not work with {obstacle}" in alone


@pytest.mark.parametrize(
    ("flags", "obstacle"),
    [
        ("--copy-drafts on --speculation off", "--speculation off"),
        ("--copy-drafts on --speculative-algorithm NGRAM", "--speculative-algorithm NGRAM"),
        ("--drafter copy --copy-drafts off", "--copy-drafts off"),
        ("--drafter copy --attn-dp-size 2", "attention DP"),
        ("--drafter copy --disaggregation-mode decode", "PD disaggregation"),
        ("--drafter copy --lora-paths a", "LoRA"),
    ],
)
def test_what_else_copying_is_refused_with(refusal, flags, obstacle):
    assert f"does not work with {obstacle}" in refusal(f"org/qwen-32b {flags}", status=2)


def test_the_older_sglang_does_not_copy(remarks, refusal, monkeypatch):
    tree = prepare.patched_tree(prepare.find_source())
    monkeypatch.setattr(prepare, "find_source", lambda _: SimpleNamespace(version="0.5.23"))
    monkeypatch.setattr(prepare, "patched_tree", lambda _: tree)
    assert remarks(WITH_DRAFTER, "copy drafts") == "off, because of SGLang 0.5.23"
    for line in (f"{WITH_DRAFTER} --copy-drafts on", "org/qwen-32b --drafter copy"):
        assert "with SGLang 0.5.23. Serve with SGLang 1.0.1" in refusal(line, status=2)


@pytest.mark.parametrize("device", ["", "--device cpu --kernels torch"])
@pytest.mark.parametrize(
    ("flags", "widest"),
    [
        ("org/target", 16),
        ("org/target --speculation on", 4),
        ("org/target --speculative-num-steps 2 --speculative-num-draft-tokens 6", 6),
        ("org/recurrent", 4),
    ],
)
def test_the_summary_gives_the_widest_round(hub, remarks, device, flags, widest):
    small = CONFIGS["qwen-32b"] | {"num_hidden_layers": 2, "vocab_size": 8}
    hub.publish("target", small)
    hub.publish("recurrent", small | {"layer_types": ["linear_attention", "full_attention"]})
    said = remarks(f"{flags} --drafter copy {device}", "copy drafts")
    assert said == f"on; the widest round verifies {widest} tokens a request"


def test_copying_alone_downloads_only_the_model(hub, machine, capsys):
    write(hub.repositories / "target", TARGET, weights({"norm": 64}, 0))
    arguments = start("org/target --drafter copy")._arguments
    assert hub.asked_for_weights == ["org/target"]
    assert "--speculative-algorithm=COPY" in arguments
    assert "--speculative-draft-model-path" not in arguments
    assert capsys.readouterr().err.count("copy drafts: on") == 1
