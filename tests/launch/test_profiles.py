"""Launch profiles: what they set, and what the patched SGLang makes of it."""

import json
import random
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.common.masking import hide_secrets
from sgl_eagle.launch import fit
from sgl_eagle.launch import plan as plan_module
from sgl_eagle.launch.hardware import Gpu, Hardware, Link
from sgl_eagle.launch.nodes import named_node, node_name
from sgl_eagle.launch.options import SglangFlags, _consumed, parse_options
from sgl_eagle.launch.plan import make_plan
from sgl_eagle.launch.profile_rules import BACKEND_FLAGS, PLACEMENT_FLAGS, RULES, TP_RULES
from sgl_eagle.launch.profiles import LaunchProfile, select_profile
from sgl_eagle.memory.model_specs import ModelSpec, read_model_spec
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree
from support.large_models import CONFIGS, KNOWN_LINE, write_configs
from support.servers import environment

RTX, B200 = "rtx-pro-6000x8", "b200x8"
DRAFT = "--speculative-draft-attention-backend"
READ_BY_SERVE = set(_consumed()._option_string_actions)
IPC = "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE=1"
KIMI_RTX = f"--tp-size=8 --mem-fraction-static=0.85 --max-running-requests=128 {IPC}"
# "node model [drafter] [flags]", and all that is set for it.
CASES = {
    f"{RTX} kimi": KIMI_RTX,
    f"{RTX} kimi llama-drafter": KIMI_RTX,
    f"{RTX} kimi mla-drafter": KIMI_RTX,
    f"{RTX} kimi {KNOWN_LINE}": "--max-running-requests=128",
    f"{RTX} kimi llama-drafter --attention-backend flashinfer": KIMI_RTX,
    f"{RTX} glm": f"--tp-size=8 {IPC}",
    f"{RTX} glm llama-drafter": f"--tp-size=8 {IPC} {DRAFT}=flashinfer",
    f"{RTX} glm mla-drafter": f"--tp-size=8 {IPC} {DRAFT}=triton",
    f"{RTX} qwen-32b llama-drafter": "",
    f"{RTX} qwen-32b --tp 2": "--enable-p2p-check",
    f"{RTX} qwen-235b llama-drafter": f"--tp-size=8 {IPC}",
    f"{RTX} qwen-235b-fp8": f"--tp-size=4 {IPC}",
    f"{B200} kimi mla-drafter": "--tp-size=8",
    f"{B200} kimi llama-drafter": f"--tp-size=8 {DRAFT}=trtllm_mha",
    f"{B200} kimi llama-drafter --page-size 32": f"--tp-size=8 {DRAFT}=flashinfer",
    f"{B200} glm llama-drafter --quantization modelopt_fp4": (
        f"--tp-size=8 {DRAFT}=trtllm_mha --speculative-draft-model-quantization=unquant"
    ),
    f"{B200} qwen-32b": "",
    f"{B200} qwen-32b --drafter copy": "--speculative-eagle-topk=1",
    f"{B200} kimi --drafter copy": "--tp-size=8",
    f"{B200} qwen-32b llama-drafter": "--speculative-eagle-topk=1",
    f"{B200} qwen-32b llama-drafter --worker stock --speculative-adaptive": (
        "--speculative-eagle-topk=1"
    ),
    f"{B200} qwen-32b llama-drafter --speculative-eagle-topk 2": "",
    f"{B200} qwen-235b llama-drafter": "--tp-size=4 --speculative-eagle-topk=1",
    "h200x8 kimi llama-drafter": "--tp-size=8",
    "h200x8 glm llama-drafter": f"--tp-size=4 {DRAFT}=flashinfer",
    "h100x4 qwen-32b": "",
    "h100x4 qwen-32b llama-drafter": "--tp-size=2",
}
# The same, with no profile: SGLang's defaults.
BARE = [f"{RTX} kimi --tp-size 8", f"{B200} kimi llama-drafter", f"{B200} qwen-32b llama-drafter"]
FULL_PREFILL = "h100x4 qwen-32b llama-drafter --cuda-graph-backend-prefill full"
# SGLang's own parser and resolution. Only its answers about the GPU are supplied.
RESOLVE = """
import argparse, json, sys, torch
from sglang.srt.arg_groups import memory_hook
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import SERVER_ARGS_SECRET_FIELD_NAMES as SECRETS, ServerArgs

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)

def resolve(sm, memory, flags):
    torch.cuda.get_device_capability = lambda *_: divmod(sm, 10)
    memory_hook.get_device_memory_capacity = lambda *_: memory / 2**20
    with override_platform(
        is_cuda=True, has_flashinfer=True, device_sm=sm, device_capability=divmod(sm, 10),
        is_sm90=sm == 90, is_hopper_with_cuda_12_3=sm == 90, is_blackwell=sm >= 100,
        is_sm100=sm == 100, is_sm100_or_sm110=sm == 100, is_sm120=sm == 120,
    ):
        arguments = ServerArgs.from_cli_args(parser.parse_args([*flags, "--device=cuda"]))
        arguments.resolve_once()
        return arguments.resolved_dict()

flags = {
    name: {"aliases": action.option_strings, "secret": action.dest in SECRETS}
    for name, action in parser._option_string_actions.items()
}
print(json.dumps([flags, [resolve(*case) for case in json.load(sys.stdin)]], default=str))
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_configs(tmp_path_factory.mktemp("large"))


def node(name):
    return named_node(name, Hardware(), dry_run=True)


def planned(models, case, variables=None, hardware=None, profile=True):
    name, model, *flags = shlex.split(case)
    drafter = models / f"{model}-{flags.pop(0)}" if flags and flags[0] in CONFIGS else None
    options = parse_options([str(models / model), *(["--drafter=d"] if drafter else []), *flags])
    hardware = hardware or node(name)
    specs = read_model_spec(models / model), drafter and read_model_spec(drafter)
    chosen = LaunchProfile()
    plan = make_plan(options, hardware)
    if profile:
        only_copies = plan.algorithm == "COPY"
        chosen = select_profile(options, hardware, *specs, variables or {}, (), only_copies)
    arguments = plan.arguments(str(models / model), drafter and str(drafter), chosen.flags)
    return SimpleNamespace(
        profile=chosen, arguments=arguments, tp_size=chosen.tp_size or options.tp_size
    )


def settings(*arguments, **options):
    profile = planned(*arguments, **options).profile
    return " ".join(str(setting) for setting in profile.settings if not setting.overridden_by)


@pytest.fixture(scope="module")
def sglang(models):
    """SGLang's flags, and what each case resolves to. One process serves all: importing is slow."""
    keys = [*((case, True) for case in CASES), *((case, False) for case in (*BARE, FULL_PREFILL))]
    lines = []
    for case, profile in keys:
        gpu = node(case.split()[0]).gpus[0]
        lines.append([gpu.sm, gpu.memory, planned(models, case, profile=profile).arguments])
    result = subprocess.run(
        [sys.executable, "-c", RESOLVE],
        input=json.dumps(lines),
        env=environment({"PYTHONPATH": str(patched_tree(find_source()))}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    flags, results = json.loads(result.stdout.splitlines()[-1])
    return flags, dict(zip(keys, results, strict=True))


@pytest.mark.parametrize("case", CASES)
def test_what_is_set_and_that_sglang_keeps_it(models, sglang, case):
    assert settings(models, case) == CASES[case]
    plan, resolved = planned(models, case), sglang[1][case, True]
    for flag in plan.profile.flags:
        name, _, value = flag.removeprefix("--").partition("=")
        expected = {"": "True", "unquant": "None"}.get(value, value)
        assert str(resolved[name.replace("-", "_")]) == expected
    assert resolved["tp_size"] == plan.tp_size
    assert resolved["trust_remote_code"] == ("--trust-remote-code" in case)
    assert resolved["host"] == ("0.0.0.0" if "--host" in case else "127.0.0.1")
    if "llama-drafter" in case:
        backend = resolved["speculative_draft_attention_backend"] or resolved["attention_backend"]
        assert backend in ("flashinfer", "triton", "fa3", "trtllm_mha")
    if case.endswith("drafter"):
        assert resolved["eagle_speculation"] == "auto"


def test_the_cases_use_every_rule(models):
    used = {s.reason for case in CASES for s in planned(models, case).profile.settings}
    assert len({reason.split("GB of")[-1] for reason in used}) == len(TP_RULES) + len(RULES)


def test_sglangs_defaults_are_as_wrong_as_the_reasons_say(models, sglang):
    kimi, llama_drafter, qwen = (sglang[1][case, False] for case in BARE)
    assert round(kimi["mem_fraction_static"], 2) == 0.77
    assert llama_drafter["attention_backend"] == "trtllm_mla"
    assert llama_drafter["speculative_draft_attention_backend"] is None
    assert qwen["attention_backend"] == "flashinfer"
    for drafter in ("", " llama-drafter", " --drafter copy"):
        assert sglang[1][f"{B200} qwen-32b{drafter}", True]["attention_backend"] == "trtllm_mha"


def test_full_prefill_graphs_fix_the_depth(sglang):
    resolved = sglang[1][FULL_PREFILL, False]
    assert resolved["speculative_algorithm"] == "EAGLE3"
    assert (resolved["eagle_speculation"], resolved["speculative_adaptive"]) == (None, False)


def test_every_source_is_in_sglang():
    (srt,) = patched_tree(find_source()).glob("sglang/srt")
    for rule in (*TP_RULES, *RULES):
        file, _, name = rule.source.partition(": ")
        assert (name or rule.name) in (srt / file).read_text(), rule


def test_flags_are_recognised_in_exactly_sglangs_spellings(sglang):
    flags = sglang[0]
    named = {name for rule in (*TP_RULES, *RULES) for name in (rule.name, *rule.overridden_by)}
    named |= {*PLACEMENT_FLAGS, *BACKEND_FLAGS, "--quantization", "--page-size"}
    for file in [*Path(fit.__file__).parent.glob("*.py"), Path(plan_module.__file__)]:
        named |= set(re.findall(r'"(--[a-z-]+)"', file.read_text())) & set(flags) - READ_BY_SERVE
    named |= {"--trust-remote-code", "--speculative-draft-window-size"}
    for watched in (name for name in named if name.startswith("--")):
        found = {flag for flag in flags if SglangFlags().followed_by([flag, "1"]).get(watched)}
        # That spelling of --drafter never reaches `rest`.
        assert found - {"--speculative-draft-model"} == set(flags[watched]["aliases"])


def test_the_secrets_that_sglang_knows_are_masked(sglang):
    for flag, facts in sglang[0].items():
        for words in ([flag, "-x y"], [f"{flag}=-x y"], [flag[:-2], "-x y"]):
            assert not (facts["secret"] and "x y" in " ".join(hide_secrets(words))), words
    shown = ["--ssl-keyfile", "f", "--hicache-storage-backend", "file", "--tp-size", "2"]
    assert hide_secrets(shown) == shown


@pytest.mark.parametrize(
    "flags",
    ["--tp-size 4", "--tp=4", "--tensor-parallel-size 4", "--tensor-par 4", "--config {yaml}"],
)
def test_the_users_flag_wins_in_any_spelling(models, tmp_path, flags):
    (tmp_path / "c.yaml").write_text("tp_size: 4\n")
    plan = planned(models, f"{B200} glm {flags.format(yaml=tmp_path / 'c.yaml')}")
    assert (plan.tp_size, plan.profile.flags) == (4, [])
    assert "--tp-size=8" not in plan.arguments


def test_a_config_file_and_the_environment_win(models, tmp_path):
    config = tmp_path / "c.yaml"
    config.write_text("mem-fraction-static: 0.9\ndisable-custom-all-reduce: false\n")
    kept = KIMI_RTX.replace(" --mem-fraction-static=0.85", "")
    assert settings(models, f"{RTX} kimi --config {config}") == kept
    for name, value, on in (
        ("SGLANG_ENABLE_PCIE_IPC_ALLREDUCE", "0", False),
        ("NCCL_P2P_DISABLE", "1", False),
        ("NCCL_P2P_DISABLE", "0", True),
    ):
        assert bool(planned(models, f"{RTX} glm", {name: value}).profile.environment) == on


@pytest.mark.parametrize("flag", ["--pp-size 2", "--dp 2", "--nnodes 2", "--base-gpu-id 0"])
def test_a_layout_of_the_users_is_left_alone(models, flag):
    assert settings(models, f"{RTX} kimi {flag}") == ""


def test_flags_that_earlier_steps_add_count_as_the_users(models):
    specs = read_model_spec(models / "kimi"), read_model_spec(models / "llama-drafter")
    added = ["--speculative-draft-window-size=255", "--base-gpu-id=0"]
    profile = select_profile(parse_options([]), node(B200), *specs, {}, added)
    assert profile.flags == [f"{DRAFT}=flashinfer"]


def test_the_pcie_kernels_need_peer_access(models):
    hardware = replace(node(RTX), link=Link.HOST)
    assert settings(models, f"{RTX} glm", hardware=hardware) == "--tp-size=8"


def test_too_few_gpus_are_pointed_out(models):
    assert "needs 8 GPUs" in planned(models, "h100x4 qwen-32b --tp 8").profile.warnings[0]
    assert not any(planned(models, case).profile.warnings for case in CASES)


def test_any_size_that_is_chosen_splits_the_model_and_exists():
    draw = random.Random(0)
    for _ in range(500):
        kv_heads = draw.choice([1, 2, 3, 4, 8])
        heads, weights = kv_heads * draw.randint(1, 8), draw.randint(1, 900) * 10**9
        model = ModelSpec(heads=heads, kv_heads=kv_heads, weights=weights)
        gpus = (Gpu("A GPU", draw.choice([24, 80, 192]) * 10**9, 89),) * draw.randint(1, 9)
        tp = select_profile(parse_options([]), Hardware(gpus), model, None, {}).tp_size or 1
        assert tp <= len(gpus) and heads % tp == 0 and 0 in (kv_heads % tp, tp % kv_heads)
        assert tp == 1 or weights > 0.75 * gpus[0].memory * tp / 2


@pytest.mark.parametrize(
    ("model", "quantization", "published_gb"),
    [("kimi", "INT4", 595), ("glm", "NVFP4", 440), ("qwen-32b", None, 65.5)],
)
def test_weights_are_estimated_from_the_config(models, model, quantization, published_gb):
    spec = read_model_spec(models / model)
    assert spec.quantization == quantization
    assert spec.weights == pytest.approx(published_gb * 10**9, rel=0.03)


def test_the_index_beats_the_estimate_and_odd_configs_give_no_size(tmp_path):
    for odd in ({}, {"hidden_size": "wide"}, {"quantization_config": {"quant_method": "new"}}):
        (tmp_path / "config.json").write_text(json.dumps(odd and CONFIGS["qwen-32b"] | odd))
        assert read_model_spec(tmp_path).weights is None
    (tmp_path / "model.safetensors.index.json").write_text('{"metadata": {"total_size": 7}}')
    assert read_model_spec(tmp_path).weights == 7


def test_nodes_by_name():
    real = (Gpu("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887 * 2**20, 120),) * 8
    assert node_name(Hardware(real)) == RTX
    assert node_name(Hardware((Gpu("NVIDIA B200", 20 * 10**9),))) == "1x NVIDIA B200"
    assert len(named_node("rtx-pro-6000x4", Hardware(real), dry_run=False).gpus) == 4
    with pytest.raises(SglEagleError, match="Add --dry-run"):
        named_node(B200, Hardware(real), dry_run=False)
    with pytest.raises(UsageError, match="as in b200x8"):
        node("b200x9")
