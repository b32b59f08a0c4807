"""`sgl-eagle bench kernels`, and through it that every kernel compiles for every architecture."""

import dataclasses
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from sgl_eagle.bench.kernels import lookup
from sgl_eagle.bench.kernels.builds import CallCounts, CompileReport
from sgl_eagle.bench.kernels.stock import STOCK
from sgl_eagle.bench.kernels.times import Latency, Timing, TimingReport
from sgl_eagle.cli.main import main
from sgl_eagle.kernels import copy_drafts
from sgl_eagle.kernels.accept import VERIFY
from sgl_eagle.kernels.support.catalog import KERNELS, SHAPES
from sgl_eagle.kernels.support.kernel import MlaShape, Shape
from sgl_eagle.kernels.support.offline import Binary

SCRIPT = Path(__file__).parents[2] / "benchmarks/bench_kernels.py"
SMALL_MLA = MlaShape(heads=2, latent_dim=32, rope_dim=16, cache_dtype=torch.bfloat16, context=20)
SMALL = Shape("small", 300, 200, hidden=64, kv_heads=2, head_dim=16, mla=SMALL_MLA)
LIMITS = {90: 232_448, 100: 232_448, 120: 101_376}
LAUNCHES = {"sample": 3, "verify": 4, "verify_attention": 2, "copy_drafts": 2}


def link_packages(folder, names):
    """Fill a folder with these distributions and what they require, and nothing else."""
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        wanted = waiting.pop()
        if str(wanted) in seen:
            continue
        seen.add(str(wanted))
        distribution = metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(distribution.locate_file(top))
        for each in map(Requirement, distribution.requires or ()):
            extras = wanted.extras or [""]
            if not each.marker or any(each.marker.evaluate({"extra": e}) for e in extras):
                waiting.append(each)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Runs the checkout's script where only torch and Triton are installed."""
    folder = tmp_path_factory.mktemp("bare")
    link_packages(folder, ["torch", "triton"])

    def run(*flags):
        command = [sys.executable, "-S", SCRIPT, "--json", *flags]
        environment = {**os.environ, "PYTHONPATH": str(folder), "TRITON_INTERPRET": "0"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_every_kernel_compiles_with_no_spill_and_within_shared_memory(bare):
    report = bare("--compile", "--batch=1")
    calls = {(call["kernel"], call["shape"]): call for call in report["calls"]}
    pairs = {(kernel.name, shape.name) for kernel in KERNELS for shape in SHAPES}
    assert set(calls) == pairs - {("verify_attention", "qwen3-8b")}
    assert all(call["launches"] == LAUNCHES.get(name, 1) for (name, _), call in calls.items())
    # Batch 1 has more programs than an H100 or a B200 has multiprocessors.
    assert calls["verify", "kimi-k2.5"]["programs"] == 160
    assert calls["verify", "kimi-k2.5"]["bytes_moved"] == 4 * 163_840 * 4
    assert calls["verify_attention", "kimi-k2.5"]["programs"] >= 128
    built = {(binary["name"], binary["capability"]) for binary in report["binaries"]}
    assert built == {(name, capability) for name, _ in built for capability in LIMITS}
    for binary in report["binaries"]:
        assert binary["spilled_bytes"] == 0 < binary["registers"], binary
        assert binary["shared_bytes"] <= LIMITS[binary["capability"]], binary
    assert calls["copy_drafts", "kimi-k2.5"]["programs"] >= 250
    loads = report.pop("copy_lookup")
    assert loads["one_pass_bytes"] == 4 * loads["tokens"] == 4 * 256_000
    assert 1 <= loads["loaded_bytes"] / loads["one_pass_bytes"] < 1.15
    assert set(report) == {"version", "torch", "triton", "calls", "binaries", "faults"}


@pytest.mark.full
def test_other_shapes_and_batches_compile(compile_probe):
    odd = Shape("odd", 50_257, 8192, hidden=576, kv_heads=3, head_dim=64, dtype=torch.float16)
    assert compile_probe("build_all", [odd]).faults == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "mla"),
    [
        (torch.float32, MlaShape(4, 56, 8, torch.float32, 100)),  # the live tests' tiny target
        (torch.bfloat16, MlaShape(64, 512, 64, torch.bfloat16, 100)),
        (torch.float16, MlaShape(12, 512, 64, torch.float8_e5m2, 100)),
        (torch.bfloat16, MlaShape(5, 256, 32, torch.bfloat16, 100)),
    ],
)
def test_other_latents_and_heads_compile(compile_probe, dtype, mla):
    shape = Shape("mla", 0, 0, 0, 0, 0, dtype, mla)
    assert compile_probe("build_all", [shape], ["verify_attention"]).faults == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("which", "message"), [("broken", "must be a power of 2"), ("spilling", "_kernel spills")]
)
def test_a_bad_kernel_is_a_fault(compile_probe, which, message):
    (fault,) = compile_probe("faults_of_a_bad_kernel", which, SMALL)
    assert message in fault


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_times_every_kernel(bare):
    timings = bare("--shape", "kimi-k2.5", "--batch", "2")["timings"]
    assert [each["kernel"] for each in timings] == [kernel.name for kernel in KERNELS]
    assert all(list(each["stock"]) == ["torch"] for each in timings)


@pytest.mark.skipif(torch.cuda.is_available(), reason="SGLang may be installed")
@pytest.mark.parametrize("name", [kernel.name for kernel in KERNELS])
def test_without_stock_packages_a_kernel_is_timed_against_torch(run_probe, name):
    timing = run_probe("time_with_a_fake_timer", name, SMALL)
    assert (timing.ours, timing.stock) == (Latency(1, 1), {"torch": Latency(2, 2)})


def test_the_torch_verify_does_the_same_job():
    (logits, temperatures, top_ks, top_ps, *rest), tree = VERIFY.example(SMALL, 3, "cpu")
    draw = (logits, temperatures, top_ks, top_ps * 1e-6, *rest)  # So both draw the top token.
    tree[0][0, 1] += 1
    tree[0][1, 3] += 1
    lengths = STOCK["verify"]["torch"](draw, tree)()
    assert lengths.tolist() == VERIFY.reference(draw, tree)[1].tolist() == [1, 3, 4]


@pytest.mark.parametrize("kernel", KERNELS[3:5], ids=lambda kernel: kernel.name)
def test_the_torch_kv_pass_does_the_same_job(kernel):
    stock = STOCK[kernel.name]["torch"](*kernel.example(SMALL, 3, "cpu"))
    torch.testing.assert_close(stock(), kernel.reference(*kernel.example(SMALL, 3, "cpu")))


def test_the_torch_attention_does_the_same_job():
    kernel, mla = KERNELS[5], dataclasses.replace(SMALL_MLA, cache_dtype=torch.float32)
    arguments = kernel.example(dataclasses.replace(SMALL, dtype=torch.float32, mla=mla), 3, "cpu")
    stock = STOCK["verify_attention"]["torch"](*arguments)
    torch.testing.assert_close(stock(), kernel.reference(*arguments))


def test_the_torch_lookup_does_the_same_job():
    arguments = copy_drafts.KERNEL.example(SMALL, 3, "cpu")
    copy = STOCK["copy_drafts"]["torch"](*arguments)()
    assert copy.equal(copy_drafts.KERNEL.reference(*arguments)[1][:, copy_drafts.COPY :])


def test_loads_become_passes():
    text = lookup.LookupLoads(1000, 4000, 4400).text()
    assert text.endswith("loads 4,400 bytes, and one pass is 4,000: 1.10 passes")


def test_a_count_that_cannot_run_is_left_out(capsys, monkeypatch):
    monkeypatch.setattr(lookup, "_CHILD", "import no_numpy")
    assert lookup.count_example() is None
    assert "copy_drafts: ModuleNotFoundError: No module named 'no_numpy'" in capsys.readouterr().err


def test_times_become_ratios_and_a_share_of_bandwidth():
    timing = Timing("verify", "a", 4, 10**7, Latency(2e-5, 5e-5), {"sglang": Latency(7e-5, 1e-4)})
    row = TimingReport("a GPU", 2e12, [timing]).text().splitlines()[-1]
    assert row.split() == ["verify", "a", "4", "20.0", "50.0", "25%", "sglang", "3.50x", "2.00x"]


def test_builds_show_the_most_that_any_variant_needs():
    binaries = [Binary("k", 120, 4, 40, 0, 64, "a"), Binary("k", 120, 4, 32, 8, 16, "b")]
    lines = (
        CompileReport([CallCounts("verify", "a", 1, 4, 160, 1000)], binaries).text().splitlines()
    )
    assert lines[2].split() == ["verify", "a", "1", "4", "160", "1,000"]
    assert lines[-1].split() == ["k", "sm_120", "2", "40", "8", "64", "101376"]
    assert [binary.fits for binary in binaries] == [True, False]
    assert not Binary("k", 120, 4, 40, 0, 101_377, "c").fits


@pytest.mark.parametrize(
    ("flags", "interpret", "message"),
    [
        (["--kernel", "smaple"], "0", "--kernel takes sample, verify"),
        (["--shape", "kimi"], "0", "--shape takes kimi-k2.5, glm-5, qwen3-8b, not 'kimi'"),
        (["--kernel=verify_attention", "--shape=qwen3-8b"], "0", "has no use in qwen3-8b"),
        ([], "1", "Unset TRITON_INTERPRET"),
    ],
)
def test_wrong_usage_is_named(capsys, monkeypatch, flags, interpret, message):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    assert main(["bench", "kernels", *flags]) == 2
    assert message in capsys.readouterr().err
