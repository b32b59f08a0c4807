"""What this machine has. Found without importing torch, which takes seconds."""

import contextlib
import itertools
import os
import re
from dataclasses import dataclass, replace
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path

import psutil
import pynvml

GB = 10**9


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    # Compute capability as in sm_120. 0 if unknown.
    sm: int = 0
    used: int = 0


class Link(StrEnum):
    """The best path that every pair of GPUs has."""

    NVLINK = "NVLink"
    PCIE = "PCIe with peer-to-peer"
    HOST = "PCIe without peer-to-peer"


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...] = ()
    cuda_packages: bool = False
    free_memory: int = 0
    link: Link | None = None
    driver: str | None = None
    # The newest CUDA that the driver runs, with any forward-compatibility libcuda that is in use.
    driver_cuda: tuple[int, int] | None = None
    # Why the machine's NVIDIA GPUs cannot be used, and the fix.
    fault: str | None = None
    # Whether the fault is a GPU that is there and does not open. The CPU is then no default.
    gpu_unopened: bool = False

    def describe_gpus(self) -> str:
        names = [gpu.name for gpu in self.gpus]
        return " and ".join(f"{names.count(name)}x {name}" for name in dict.fromkeys(names))


def _open_all() -> tuple[list[object], list[str]]:
    """The GPUs that open, which alone CUDA numbers, and each other one with its error."""
    handles, failures = [], []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pynvml.nvmlDeviceGetName(handle)  # A GPU that has fallen off the bus may fail only now.
            handles.append(handle)
        except pynvml.NVMLError as error:
            failures.append(f"GPU {index} ({error})")
    return handles, failures


def _unopened(host: Hardware, failures: list[str], others: list[object]) -> Hardware:
    fault = (
        f"cannot open NVIDIA {', '.join(failures)}. Check that nvidia-smi works, and that this "
        "user and container may use /dev/nvidia*."
    )
    if others:
        uuids = ",".join(map(pynvml.nvmlDeviceGetUUID, others))
        fault += f" To use only the other GPUs, set CUDA_VISIBLE_DEVICES={uuids}."
    return replace(host, fault=fault, gpu_unopened=True)


def _visible(handles: list[object]) -> list[object]:
    """NVML ignores CUDA_VISIBLE_DEVICES. CUDA reads it up to the first entry that names no GPU."""
    if (entries := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    visible = []
    for entry in map(str.strip, entries.split(",")):
        if entry.startswith("MIG-"):
            found = [pynvml.nvmlDeviceGetHandleByUUID(entry)]
        elif entry.startswith("GPU-"):
            found = [each for each in handles if pynvml.nvmlDeviceGetUUID(each).startswith(entry)]
        else:
            found = handles[int(entry) :][:1] if entry.isdecimal() else []
        if len(found) != 1:
            break
        visible += found
    return visible


def _gpu(handle: object) -> Gpu:
    # A GPU that shares the host's memory reports none of its own.
    memory, used, sm = psutil.virtual_memory().total, 0, 0
    with contextlib.suppress(pynvml.NVMLError):
        info = pynvml.nvmlDeviceGetMemoryInfo(handle)
        memory, used = int(info.total), int(info.used)
    with contextlib.suppress(pynvml.NVMLError):
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        sm = 10 * major + minor
    return Gpu(pynvml.nvmlDeviceGetName(handle), memory, sm, used)


def _link(handles: list[object]) -> Link | None:
    if len(handles) < 2:
        return None
    # NVML's capability indices: 2 is NVLink, and 1 is writing to a peer's memory.
    for link, index in ((Link.NVLINK, 2), (Link.PCIE, 1)):
        with contextlib.suppress(pynvml.NVMLError):
            pairs = itertools.combinations(handles, 2)
            statuses = {pynvml.nvmlDeviceGetP2PStatus(*pair, index) for pair in pairs}
            if statuses == {pynvml.NVML_P2P_STATUS_OK}:
                return link
    return Link.HOST


def _gpu_on_pci_bus(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Whether there is an NVIDIA display or 3D controller. This needs no driver."""
    with contextlib.suppress(OSError):
        return any(
            (device / "vendor").read_text().strip() == "0x10de"
            and (device / "class").read_text().startswith("0x03")
            for device in devices.iterdir()
        )
    return False


def _fault(error: pynvml.NVMLError) -> str | None:
    absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    if error.value not in absent:
        return f"NVIDIA's driver fails ({error}). Reload it or reboot, until nvidia-smi works."
    if _gpu_on_pci_bus():
        return (
            f"this machine has an NVIDIA GPU, but no driver answers ({error}). Install the driver; "
            "in Docker, pass --gpus all."
        )
    return None


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Available memory. In a container the kernel reports the host's, so ask the cgroup too."""
    free = psutil.virtual_memory().available
    try:
        limit = int((cgroup / "memory.max").read_text())
        stats = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return min(free, limit - int(stats["anon"]))
    except (OSError, ValueError, KeyError):  # No cgroup, or a limit of "max".
        return free


def torch_cuda() -> tuple[int, int] | None:
    """The CUDA that the installed torch is built for, from its version.py."""
    spec = find_spec("torch")
    file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    text = file.read_text() if file and file.is_file() else ""
    match = re.search(r"""^cuda\b.*= ['"](\d+)\.(\d+)""", text, re.MULTILINE)
    return (int(match[1]), int(match[2])) if match else None


def _driver_cuda() -> tuple[int, int]:
    version = pynvml.nvmlSystemGetCudaDriverVersion()
    # This one asks the libcuda that the loader finds, which may be cuda-compat's newer one.
    with contextlib.suppress(pynvml.NVMLError):
        version = max(version, pynvml.nvmlSystemGetCudaDriverVersion_v2())
    return version // 1000, version % 1000 // 10


def detect_hardware() -> Hardware:
    cuda_packages = all(find_spec(name) for name in ("flashinfer", "sgl_kernel"))
    host = Hardware((), cuda_packages, free_memory())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and chosen.strip() in ("", "-1"):
        return host
    try:
        pynvml.nvmlInit()
        every, failures = _open_all()
        handles = _visible(every)
        # A cluster's job is denied the GPUs of other jobs, and is told which are its own.
        if failures and (chosen is None or len(handles) < len(chosen.split(","))):
            return _unopened(host, failures, every)
        if every and not handles:
            fault = f"CUDA_VISIBLE_DEVICES names none of the {len(every)} GPUs. Fix or unset it."
            return replace(host, fault=fault)
        return replace(
            host,
            gpus=tuple(map(_gpu, handles)),
            link=_link(handles),
            driver=pynvml.nvmlSystemGetDriverVersion(),
            driver_cuda=_driver_cuda(),
        )
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return _unopened(host, [f"GPUs ({error})"], [])
        return replace(host, fault=_fault(error))
