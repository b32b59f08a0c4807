"""`sgl-eagle doctor`: on this machine, and its judgement of others."""

import json
from dataclasses import replace

import pytest
from packaging.specifiers import SpecifierSet

from sgl_eagle.cli.main import main
from sgl_eagle.doctor.gpus import diagnose_gpus
from sgl_eagle.doctor.patches import diagnose_patches
from sgl_eagle.doctor.software import Software, cuda_smoke_test, diagnose_software
from sgl_eagle.doctor.storage import diagnose_folder, diagnose_shared_memory
from sgl_eagle.launch.hardware import Gpu, Hardware, Link
from sgl_eagle.launch.nodes import named_node
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree

NODE = replace(named_node("b200x8", Hardware(), True), driver="580.95.05", driver_cuda=(13, 0))
VERSIONS = {"torch": "2.15.0+cu130", "triton": "3.9.0", "flashinfer-python": "0.7.7"}
PINS = {"torch": SpecifierSet("==2.15.0"), "flashinfer-python": SpecifierSet("==0.7.7")}
SOFTWARE = Software(VERSIONS, PINS, torch_cuda=(13, 0), nvcc="nvcc")


def problems(hardware, software):
    findings = [*diagnose_gpus(hardware, software), *diagnose_software(hardware, software)]
    assert all(bool(finding.fix) == (finding.status != "ok") for finding in findings)
    return [finding for finding in findings if finding.status != "ok"]


def test_this_machine(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    tree = patched_tree(find_source())
    assert main(["doctor", "--json"]) == 0
    found = {row["topic"]: row["found"] for row in json.loads(capsys.readouterr().out)["findings"]}
    assert {"GPUs", "Triton", "FlashInfer", "SGLang", "shared memory", "cache"} <= set(found)
    assert found["patches"].endswith(f"applied in {tree}")


def test_a_healthy_node_has_no_problem():
    assert problems(NODE, SOFTWARE) == []
    assert "--hardware b200x8" in next(diagnose_gpus(NODE, SOFTWARE)).found
    # With cuda-compat, an older driver does.
    assert problems(replace(NODE, driver_cuda=(12, 8)), SOFTWARE) == []


@pytest.mark.parametrize(
    ("hardware", "software", "status", "fix"),
    [
        ({"cuda_packages": False}, {}, "fail", '".[cuda]"'),
        ({"driver_cuda": (12, 8)}, {"cuda_error": "too old"}, "fail", "driver to 580 or newer"),
        ({}, {"cuda_error": "Error 802: system not yet initialized"}, "fail", "fabricmanager"),
        ({}, {"torch_cuda": None}, "fail", '".[cuda]"'),
        ({}, {"torch_cuda": (12, 6)}, "fail", "12.8 or newer"),
        ({"gpus": (Gpu("V100", 2**34, 70),)}, {}, "fail", "sm_75"),
        ({"gpus": (), "fault": "No driver. Install it."}, {}, "fail", "Install it."),
        ({"gpus": ()}, {}, "warn", "--gpus all"),
        ({"gpus": (*NODE.gpus, Gpu("L4", 2**34, 89))}, {}, "warn", "of one kind"),
        ({"gpus": (replace(NODE.gpus[0], used=10**11),)}, {}, "warn", "nvidia-smi lists"),
        ({"link": Link.HOST}, {}, "warn", "topo -p2p"),
        ({}, {"versions": VERSIONS | {"flashinfer-python": "0.6.1"}}, "warn", "python==0.7.7"),
        ({}, {"nvcc": None}, "warn", "CUDA_HOME"),
    ],
)
def test_each_problem_comes_with_its_fix(hardware, software, status, fix):
    (problem,) = problems(replace(NODE, **hardware), replace(SOFTWARE, **software))
    assert problem.status == status
    assert fix in problem.fix


@pytest.mark.full
def test_the_smoke_test_gives_torchs_own_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Error: " in cuda_smoke_test()


def test_storage(tmp_path):
    statuses = [diagnose_shared_memory(64 * 2**20, gpus).status for gpus in (0, 1, 8)]
    assert statuses == ["ok", "warn", "fail"]
    assert diagnose_folder("cache", tmp_path / "new/er", 1, "", "VAR").status == "ok"
    assert "set VAR" in diagnose_folder("cache", tmp_path, 10**18, "", "VAR").fix
    (tmp_path / "file").touch()
    assert "cannot be written" in diagnose_folder("cache", tmp_path / "file/x", 1, "", "VAR").found


def test_an_empty_cache_stays_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_EAGLE_CACHE", str(tmp_path))
    assert "not here yet" in next(diagnose_patches("1.0.1")).found
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("version", "found"), [("0.1", "not supported"), ("1.0.1", "do not fit")])
def test_an_sglang_that_cannot_be_patched(tmp_path, capsys, monkeypatch, version, found):
    monkeypatch.setenv("SGL_EAGLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "sglang/srt").mkdir(parents=True)
    (tmp_path / "sglang/__init__.py").touch()
    (tmp_path / "sglang/_version.py").write_text(f"__version__ = '{version}'\n")
    assert main(["doctor", "--sglang", str(tmp_path)]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert found in report
    assert "Not fit to serve" in report
