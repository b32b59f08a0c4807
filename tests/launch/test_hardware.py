"""Reading GPUs. NVML's answers are supplied, as no test machine need have a GPU."""

from types import SimpleNamespace

import pynvml
import pytest

from sgl_eagle.cli.main import main
from sgl_eagle.doctor.gpus import diagnose_gpus
from sgl_eagle.doctor.software import Software
from sgl_eagle.launch import hardware
from sgl_eagle.launch.hardware import Link, detect_hardware
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.plan import make_plan


@pytest.fixture
def nvml(monkeypatch):
    """Four GPUs, of which 0 and 1 share an NVLink, and 3 reaches no other."""

    def reach(first, second, index):
        pair = {first, second}
        return 0 if (pair == {0, 1} if index == 2 else 3 not in pair) else 5

    answers = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 4,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetName": lambda index: f"GPU {index}",
        "DeviceGetUUID": lambda index: f"GPU-{index}abc",
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(total=96, used=1),
        "DeviceGetCudaComputeCapability": lambda _: (12, 0),
        "DeviceGetP2PStatus": reach,
        "SystemGetDriverVersion": lambda: "580.95.05",
        "SystemGetCudaDriverVersion": lambda: 13020,
        "SystemGetCudaDriverVersion_v2": lambda: 13020,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_node_is_read(nvml):
    found = detect_hardware()
    assert found.gpus[3] == hardware.Gpu("GPU 3", 96, 120, 1)
    assert (found.driver, found.driver_cuda, found.link) == ("580.95.05", (13, 2), Link.HOST)


def test_a_forward_compatibility_libcuda_counts(nvml, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12080)
    for loaded, expected in ((12080, (12, 8)), (13000, (13, 0))):
        monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion_v2", lambda v=loaded: v)
        assert detect_hardware().driver_cuda == expected


@pytest.mark.parametrize(
    ("visible", "indices", "link"),
    [
        ("1,0", [1, 0], Link.NVLINK),
        ("0, 1, 2", [0, 1, 2], Link.PCIE),
        ("GPU-2a,GPU-3abc", [2, 3], Link.HOST),
        ("2,9,1", [2], None),
        ("", [], None),
        ("-1", [], None),
    ],
)
def test_only_visible_gpus_count(nvml, monkeypatch, visible, indices, link):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = detect_hardware()
    assert [gpu.name for gpu in found.gpus] == [f"GPU {index}" for index in indices]
    assert (found.link, found.fault) == (link, None)


def test_hiding_every_gpu_by_mistake_is_a_fault(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "all")
    assert "names none of the 4 GPUs" in detect_hardware().fault


@pytest.mark.parametrize(
    ("code", "on_pci_bus", "fault"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, "driver fails"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, "--gpus all"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, False, None),
    ],
)
def test_a_broken_driver_is_told_from_no_gpu(nvml, monkeypatch, code, on_pci_bus, fault):
    def fail():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(hardware, "_gpu_on_pci_bus", lambda: on_pci_bus)
    found = detect_hardware()
    assert found.gpus == ()
    assert fault in found.fault if fault else found.fault is None


def deny(monkeypatch, indices, code=pynvml.NVML_ERROR_NO_PERMISSION, call="DeviceGetHandleByIndex"):
    allowed = getattr(pynvml, f"nvml{call}")

    def answer(*index):
        if not index or index[0] in indices:
            raise pynvml.NVMLError(code)
        return allowed(*index)

    monkeypatch.setattr(pynvml, f"nvml{call}", answer)


@pytest.mark.parametrize(
    ("failure", "named"),
    [
        (([0, 1, 2, 3],), "GPU 0 (Insufficient Permissions), GPU 1"),
        (([2],), "GPU 2 (Insufficient Permissions). "),
        (([1], pynvml.NVML_ERROR_GPU_IS_LOST), "GPU 1 (GPU is lost)"),
        (([1], pynvml.NVML_ERROR_GPU_IS_LOST, "DeviceGetName"), "GPU 1 (GPU is lost)"),
        (([], pynvml.NVML_ERROR_NO_PERMISSION, "Init"), "GPUs (Insufficient Permissions)"),
    ],
)
def test_a_gpu_that_does_not_open_is_an_error_that_names_it(
    nvml, monkeypatch, capsys, failure, named
):
    deny(monkeypatch, *failure)
    for flags in ([], ["--device=cuda"], ["--hardware=b200"], ["--dry-run"]):
        assert main(["serve", *flags]) == 1
        assert named in capsys.readouterr().err
    found = detect_hardware()
    (diagnosis,) = diagnose_gpus(found, Software())
    assert (diagnosis.status, named.rstrip(". ") in diagnosis.found) == ("fail", True)
    assert diagnosis.found.endswith("starts only with --device cpu")
    for flag in ("--device=cpu", "--hardware=cpu"):
        assert make_plan(parse_options([flag]), found).on_cpu


def test_the_gpus_that_open_can_be_chosen(nvml, monkeypatch):
    deny(monkeypatch, [0, 1])
    assert detect_hardware().fault.endswith("set CUDA_VISIBLE_DEVICES=GPU-2abc,GPU-3abc.")
    for visible in ("GPU-2abc,GPU-3abc", "0,1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        found = detect_hardware()
        assert ([gpu.name for gpu in found.gpus], found.fault) == (["GPU 2", "GPU 3"], None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-2abc,GPU-0abc")
    assert detect_hardware().gpu_unopened


def test_the_bus_shows_a_gpu_and_not_a_switch(tmp_path):
    for name, kind, found in (("switch", "0x068000", False), ("gpu", "0x030200", True)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text("0x10de\n")
        (tmp_path / name / "class").write_text(f"{kind}\n")
        assert hardware._gpu_on_pci_bus(tmp_path) == found
