"""What this machine has. Found without importing torch, which takes seconds."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import pynvml


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...] = ()
    cuda_packages: bool = False
    free_memory: int = 0


def _gpus() -> tuple[Gpu, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return ()
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return tuple(Gpu(pynvml.nvmlDeviceGetName(handle), _memory(handle)) for handle in handles)
    except pynvml.NVMLError:
        return ()


def _memory(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:  # A GPU that shares the host's memory reports none of its own.
        return psutil.virtual_memory().total


def _free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Available memory. In a container the kernel reports the host's, so ask the cgroup too."""
    free = psutil.virtual_memory().available
    try:
        limit = int((cgroup / "memory.max").read_text())
        stats = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return min(free, limit - int(stats["anon"]))
    except (OSError, ValueError, KeyError):  # No cgroup, or a limit of "max".
        return free


def detect_hardware() -> Hardware:
    cuda_packages = all(find_spec(name) for name in ("flashinfer", "sgl_kernel"))
    return Hardware(_gpus(), cuda_packages, _free_memory())
