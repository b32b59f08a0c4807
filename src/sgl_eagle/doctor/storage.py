"""Memory, shared memory, and the folders that serving writes to."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from sgl_eagle.common.cache import cache_dir
from sgl_eagle.doctor.diagnosis import Diagnosis
from sgl_eagle.launch.hardware import GB, Hardware


def diagnose_folder(topic: str, folder: Path, needed: float, why: str, variable: str) -> Diagnosis:
    """A full or read-only folder only warns, as it may already hold all that is needed."""
    # os.path, as Path.exists raises for a folder that we may not enter.
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        fix = f"Set {variable} to a writable folder, unless this one is filled already."
        return Diagnosis(topic, f"{folder} cannot be written", "warn", fix)
    free = shutil.disk_usage(nearest).free
    found = f"{free / GB:.1f} GB free in {folder}"
    if free < needed:
        return Diagnosis(topic, f"{found}, and {why}", "warn", f"Free some, or set {variable}.")
    return Diagnosis(topic, found)


def diagnose_shared_memory(free: int, gpus: int) -> Diagnosis:
    """Ranks exchange batches through /dev/shm, and NCCL uses it for GPUs without peer access."""
    found = f"{free / GB:.2f} GB free in /dev/shm"
    if gpus and free < GB:
        fix = "In Docker, pass --shm-size 32g. Elsewhere: mount -o remount,size=32G /dev/shm"
        return Diagnosis("shared memory", found, "fail" if gpus > 1 else "warn", fix)
    return Diagnosis("shared memory", found)


def diagnose_storage(hardware: Hardware) -> Iterator[Diagnosis]:
    found = f"{hardware.free_memory / GB:.1f} GB available, {len(os.sched_getaffinity(0))} cores"
    if hardware.free_memory < 5 * GB:
        yield Diagnosis("memory", found, "warn", "Free some: the smallest server takes about 5 GB.")
    else:
        yield Diagnosis("memory", found)
    shared = Path("/dev/shm")
    free = shutil.disk_usage(shared).free if shared.is_dir() else 0
    yield diagnose_shared_memory(free, len(hardware.gpus))
    yield diagnose_folder("cache", cache_dir(), 0.3 * GB, "patching takes 0.3", "SGL_EAGLE_CACHE")
    large = len(hardware.gpus) >= 8
    needed, why = (600, "Kimi-K2.5 takes 600") if large else (1, "a small model takes up to 1")
    models = Path(constants.HF_HUB_CACHE).absolute()
    yield diagnose_folder("downloads", models, needed * GB, why, "HF_HOME")
