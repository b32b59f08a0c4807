"""What a result depends on beside its settings: the hardware, the software and the weights."""

import contextlib
import hashlib
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from sgl_eagle.bench.sweep.results import Machine
from sgl_eagle.launch.hardware import Hardware
from sgl_eagle.launch.plan import Plan, drafter_model, target_model

_PACKAGES = ("sgl-eagle", "torch", "triton", "transformers", "flashinfer-python")
# Variables that change speed. Only switches and numbers are kept: others could be secrets or paths.
_RECORDED = re.compile(r"(OMP|MKL|NCCL|SGLANG)_\w+|TRITON_INTERPRET|CUDA_VISIBLE_DEVICES")
_SECRET = re.compile(r"KEY|TOKEN$|SECRET|PASSWORD")
_PLAIN = re.compile(r"[\d,.|-]{1,40}|true|false", re.I)


def _cpu() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.machine()


def _digest(files: Iterable[Path]) -> str:
    """Hash each file's size, start and end. Weights are too large, and training changes all."""
    whole = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            whole.update(f"{path.name} {size}".encode() + file.read(1 << 18))
            file.seek(max(0, size - (1 << 18)))
            whole.update(file.read())
    return whole.hexdigest()[:12]


def _server_code() -> str:
    """A digest of what a server runs, as editing a checkout leaves its version number alone."""
    packages = ("patches", "kernels", "runtime", "launch", "common", "checkpoint")
    folders = [Path(import_module(f"sgl_eagle.{name}").__path__[0]) for name in packages]
    files = [file for folder in folders for file in sorted(folder.rglob("*"))]
    return _digest(file for file in files if file.suffix in (".py", ".safetensors"))


def _weights(plans: list[Plan]) -> dict[str, str]:
    # The arms share one model and one drafter, though off and copy load no drafter.
    names = [("model", plan.model) for plan in plans] + [("drafter", p.drafter) for p in plans]
    paths = [(role, Path(name).expanduser()) for role, name in names if name]
    folders = {role: path for role, path in paths if path.is_dir()}
    kinds = (".json", ".safetensors", ".bin", ".pt")
    return {
        role: _digest(sorted(file for file in folder.iterdir() if file.suffix in kinds))
        for role, folder in folders.items()
    }


def hub_commits(plans: list[Plan]) -> dict[str, str]:
    """Of the model and the drafter, where they are on Hugging Face."""
    models = {
        model for plan in plans for model in (target_model(plan.options), drafter_model(plan))
    }
    return {model.role: model.locate().name for model in models if model and model.is_on_hub}


def at_commits(plan: Plan, commits: dict[str, str]) -> Plan:
    """A sweep takes hours, and an arm that starts late must not get a newer commit."""
    options = replace(
        plan.options,
        revision=commits.get("model", plan.options.revision),
        drafter_revision=commits.get("drafter", plan.options.drafter_revision),
    )
    return replace(plan, options=options)


def describe_machine(hardware: Hardware, plans: list[Plan], commits: dict[str, str]) -> Machine:
    """`plans` is empty if the servers already run."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES if plans else _PACKAGES[:1]:
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    if plans:
        versions["server code"] = _server_code()
    return Machine(
        device=("cpu" if plans[0].on_cpu else "gpu") if plans else None,
        cpu=_cpu(),
        cores=len(os.sched_getaffinity(0)),
        memory_gb=round(psutil.virtual_memory().total / 2**30),
        gpus=[gpu.name for gpu in hardware.gpus],
        versions=versions,
        environment={
            name: value
            for name, value in sorted(os.environ.items())
            if _RECORDED.fullmatch(name) and _PLAIN.fullmatch(value) and not _SECRET.search(name)
        },
        weights=_weights(plans),
        commits=dict(sorted(commits.items())),
    )
