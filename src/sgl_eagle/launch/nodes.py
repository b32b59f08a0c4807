"""Machines by name, for `--hardware`, and the name of a detected one."""

import re
from dataclasses import replace

from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.launch.hardware import Gpu, Hardware, Link, detect_hardware

_MIB = 2**20
# Memory is as nvidia-smi reports it.
_GPU_TYPES = {
    "rtx-pro-6000": (Gpu("NVIDIA RTX PRO 6000", 97887 * _MIB, 120), Link.PCIE),
    "b200": (Gpu("NVIDIA B200", 183359 * _MIB, 100), Link.NVLINK),
    "h200": (Gpu("NVIDIA H200", 143771 * _MIB, 90), Link.NVLINK),
    "h100": (Gpu("NVIDIA H100", 81559 * _MIB, 90), Link.NVLINK),
}
NODE_NAMES = f"cpu, or one of {', '.join(_GPU_TYPES)} with a count, as in b200x8"


def named_node(name: str, found: Hardware, dry_run: bool) -> Hardware:
    """The machine that `--hardware` names. Only a dry run may name one other than this."""
    if name == "cpu":
        return replace(found, gpus=(), link=None)
    match = re.fullmatch(rf"({'|'.join(_GPU_TYPES)})(?:x([1-8]))?", name.lower())
    if not match:
        raise UsageError(f"unknown --hardware {name}. It takes {NODE_NAMES}.")
    (gpu, link), count = _GPU_TYPES[match[1]], int(match[2] or 1)
    is_this_machine = sum(each.sm == gpu.sm for each in found.gpus) >= count
    if not dry_run and found.fault:
        raise SglEagleError(f"--hardware {name}, but {found.fault}")
    if not dry_run and not is_this_machine:
        raise SglEagleError(
            f"--hardware {name} means {count} sm_{gpu.sm} GPUs, and this machine has "
            f"{found.describe_gpus() or 'no GPU'}. Add --dry-run to see the plan for it."
        )
    if found.gpus and not is_this_machine:  # The driver of these GPUs says nothing of the other's.
        found = replace(found, driver=None, driver_cuda=None)
    return replace(
        found,
        gpus=(gpu,) * count,
        link=link if count > 1 else None,
        cuda_packages=found.cuda_packages or dry_run,
    )


def hardware_for(name: str | None, dry_run: bool) -> Hardware:
    """The machine to plan for: the one that `--hardware` names, or else this one."""
    found = detect_hardware()
    return named_node(name, found, dry_run) if name else found


def node_name(hardware: Hardware) -> str:
    """As `--hardware` would name these GPUs, or else a description."""
    for kind, (model, _) in _GPU_TYPES.items():
        # The name is not enough, as a MIG slice has the name of its whole GPU.
        if all(
            gpu.name.startswith(model.name) and gpu.memory > 0.95 * model.memory
            for gpu in hardware.gpus
        ):
            return f"{kind}x{len(hardware.gpus)}"
    return hardware.describe_gpus()
