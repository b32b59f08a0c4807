"""What would stop the server a minute from now, or surprise its user, found before it starts."""

import contextlib
import errno
import ipaddress
import json
import re
import socket
from pathlib import Path

from sgl_eagle.checkpoint.mtp_head import lacks_mtp_head
from sgl_eagle.common.draft_shape import COPY_ALGORITHM
from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.common.keys import API_KEY
from sgl_eagle.common.models import count_parameters, has_weights
from sgl_eagle.launch.hardware import GB, Hardware, torch_cuda
from sgl_eagle.launch.options import COPY_DRAFTER
from sgl_eagle.launch.plan import Plan
from sgl_eagle.memory.model_specs import read_model_spec

# Memory beside the weights: Python, torch and SGLang in the HTTP server and the detokenizer, the
# smallest useful KV cache, and a scheduler process for each rank.
_CPU_OVERHEAD = 2 * GB
_CPU_RANK_OVERHEAD = 1 * GB

INSTALL_CUDA = 'pip install ".[cuda]" in the checkout'
_BLACKWELL_CUDA = (12, 8)
# The first driver branch that runs each CUDA, from NVIDIA's guide to CUDA compatibility.
_FIRST_DRIVER = {(12, 0): 525, _BLACKWELL_CUDA: 570, (13, 0): 580}
# Where the package cuda-compat, and so NVIDIA's images, keep a newer libcuda.
_COMPAT = Path("/usr/local/cuda/compat")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def check_port(host: str, port: int) -> None:
    if not 0 < port < 65536:
        raise UsageError(f"--port must be from 1 to 65535, not {port}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SglEagleError(
                f"port {port} on {host} is in use. Stop what holds it, or pass another --port."
            ) from None
        raise SglEagleError(f"cannot listen on --host {host} --port {port}: {error}") from None


def _gpu_cuda(hardware: Hardware) -> tuple[int, int]:
    """The oldest CUDA that knows these GPUs."""
    return _BLACKWELL_CUDA if any(gpu.sm >= 100 for gpu in hardware.gpus) else (0, 0)


def torch_fix(hardware: Hardware, built: tuple[int, int] | None) -> str | None:
    """What to do if a torch that is built for this CUDA cannot use the GPUs, with any driver."""
    if built is None:
        return f"{INSTALL_CUDA}."
    if built < _gpu_cuda(hardware):
        return f"Blackwell needs CUDA 12.8 or newer: {INSTALL_CUDA}."
    return None


def driver_fix(hardware: Hardware, built: tuple[int, int] | None) -> str | None:
    """What to do if the driver is too old for the GPUs, or for a torch built for this CUDA."""
    # A driver runs every minor version of its CUDA.
    needed = max((built[0] if built else 0, 0), _gpu_cuda(hardware))
    if hardware.driver_cuda is None or hardware.driver_cuda >= needed:
        return None
    branch = _FIRST_DRIVER.get(needed)
    newer = f"{branch} or newer" if branch else f"one for CUDA {needed[0]}"
    compat = f"install cuda-compat for CUDA {needed[0]} and " * (not any(_COMPAT.glob("libcuda*")))
    return (
        f"Upgrade NVIDIA's driver to {newer}. Or, on a data-center GPU, {compat}put {_COMPAT} "
        "first in LD_LIBRARY_PATH."
    )


def describe_driver(hardware: Hardware, built: tuple[int, int] | None) -> str:
    major, minor = hardware.driver_cuda or (0, 0)
    torch = f"is built for {built[0]}.{built[1]}" if built else "has no CUDA"
    return f"{hardware.driver}, for CUDA up to {major}.{minor}; torch {torch}"


def _sglang_cuda(tree: Path) -> tuple[int, int] | None:
    """The CUDA of the packages that this SGLang requires."""
    metadata = "".join(file.read_text("utf-8") for file in tree.glob("sglang-*/METADATA"))
    match = re.search(r"^Requires-Dist: cuda-python *[>=]=(\d+)\.(\d+)", metadata, re.MULTILINE)
    return (int(match[1]), int(match[2])) if match else None


def check_driver(plan: Plan, hardware: Hardware, tree: Path) -> None:
    """Refuse a driver or a torch that cannot run on these GPUs. `tree` is the patched SGLang."""
    if not plan.on_cuda or hardware.driver_cuda is None:
        return
    built, gpus = torch_cuda(), hardware.describe_gpus()
    if built is None and plan.options.dry_run:  # A dry run may come before the [cuda] extra.
        built = _sglang_cuda(tree)
    elif fix := torch_fix(hardware, built):
        found = describe_driver(hardware, built)
        raise SglEagleError(f"torch cannot use {gpus}: the driver is {found}. Fix: {fix}")
    if fix := driver_fix(hardware, built):
        found = describe_driver(hardware, built)
        raise SglEagleError(f"NVIDIA's driver is too old to serve on {gpus}: it is {found}. {fix}")


def _least_parameters(folder: Path) -> int:
    """A lower bound from the index or the config, for a model whose weights are not here."""
    spec = read_model_spec(folder)
    # A quantised checkpoint may pack its weights into 32-bit integers.
    parameters = (spec.weights or 0) // (4 if spec.quantization else 2)
    # The config's estimate assumes gated MLPs and an untied head, so it can be far too high.
    return parameters if spec.is_weighed else parameters // 2


def check_cpu_memory(plan: Plan, hardware: Hardware, folders: list[Path]) -> None:
    """Refuse weights that cannot fit. The estimates are lower bounds, so a pass is no promise."""
    options = plan.options
    if options.nnodes > 1:
        return
    parameters = sum(map(count_parameters, folders))
    if "--json-model-override-args" not in options.sglang_flags:  # It may shrink the model.
        parameters += sum(_least_parameters(each) for each in folders if not has_weights(each))
    needed = parameters * (2 if options.half_precision else 4)
    needed += _CPU_OVERHEAD + _CPU_RANK_OVERHEAD * options.tp_size
    if needed > hardware.free_memory:
        remedy = "" if options.half_precision else ", pass --dtype bfloat16"
        raise SglEagleError(
            f"too little memory: {plan.model} needs at least {needed / GB:.1f} GB on a CPU, "
            f"and {hardware.free_memory / GB:.1f} GB is available. Free some{remedy} or serve "
            "a smaller model."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _has_own_tokenizer_code(folder: Path) -> bool:
    """Only the tokenizer counts, as SGLang has its own config class for most such models."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return bool(json.loads((folder / "tokenizer_config.json").read_bytes())["auto_map"])
    return False


def launch_warnings(plan: Plan, hardware: Hardware, model: Path | None) -> list[str]:
    """`model` is the model's folder, if it has one."""
    options, found = plan.options, []
    if hardware.fault and plan.on_cpu and "cpu" not in (options.device, options.hardware):
        found.append(f"serving on the CPU: {hardware.fault} To use the CPU, pass --device cpu.")
    if not _is_loopback(options.host) and not options.api_key:
        found.append(
            f"--host {options.host} has no --api-key. Anyone who can reach port {options.port} "
            f"can use the model. Set {API_KEY} to require a key."
        )
    if plan.drafter == COPY_DRAFTER:
        found.append(
            f"--drafter {COPY_DRAFTER} is taken as the drafter in the folder ./{COPY_DRAFTER}. "
            f"Write ./{COPY_DRAFTER} for that, or pass --speculative-algorithm {COPY_ALGORITHM} to "
            "draft by copying alone."
        )
    own_head = plan.algorithm in ("NEXTN", "EAGLE") and plan.drafter is None
    if own_head and model and lacks_mtp_head(model):
        found.append(
            f"--speculative-algorithm {plan.algorithm} drafts with the model's own MTP head, and "
            f"the files of {plan.model} show none. Pass a --drafter, or serve a checkpoint that "
            "has the head."
        )
    trusted = "--trust-remote-code" in options.sglang_flags
    if model and _has_own_tokenizer_code(model) and not trusted:
        found.append(
            f"the tokenizer of {plan.model} is code in its repository, which runs only with "
            "--trust-remote-code. Read it, then pass that flag if the start fails."
        )
    return found
