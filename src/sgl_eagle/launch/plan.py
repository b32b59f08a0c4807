"""Decide how to serve. Pure: options and hardware in, SGLang's command line and the reasons out."""

from dataclasses import dataclass, replace

from sgl_eagle.common.draft_shape import draft_shape
from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.launch.hardware import Hardware
from sgl_eagle.launch.options import BUILTIN_DRAFTER, DEFAULT_MODEL, Options
from sgl_eagle.launch.profiles import Tuning

_HOW_TO_GET_ONE = "Pass one with --drafter PATH, or make one with `sgl-eagle drafter`."
# With no GPU, every process would warn of each GPU feature that it imports.
QUIET_IMPORTS = {"PYTHONWARNINGS": "ignore:Only CUDA,ignore:Triton is not supported"}
_CPU_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    # The server's processes are forked, so what they read at import is set before the first starts.
    "SGL_EAGLE_FORK": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    **QUIET_IMPORTS,
}


@dataclass(frozen=True)
class Plan:
    options: Options
    on_cpu: bool
    model: str
    drafter: str | None
    # SGLang's flags, less the two folders, which are known only once they are fetched.
    flags: tuple[str, ...]
    environment: dict[str, str]
    # What was decided, by topic, for the user to read.
    decisions: dict[str, str]
    tuning: Tuning

    @property
    def served_name(self) -> str:
        return self.options.served_model_name or self.model

    def arguments(self, model_folder: str, drafter_folder: str | None) -> list[str]:
        drafter = ["--speculative-draft-model-path", drafter_folder] if drafter_folder else []
        return ["--model-path", model_folder, *drafter, *self.flags]


def _device(options: Options, hardware: Hardware) -> tuple[bool, str]:
    if options.device == "cpu" or (options.device is None and options.hardware == "cpu"):
        return True, "CPU, as asked, with the portable backend"
    if options.device is not None and not options.device.startswith("cuda"):
        return False, f"{options.device}, as asked"
    if not hardware.gpus:
        if options.device is not None:
            cause = hardware.fault or "no NVIDIA GPU was found"
            raise SglEagleError(f"--device {options.device}, but {cause}")
        return True, "CPU with the portable backend, because no NVIDIA GPU was found"
    found = hardware.describe_gpus()
    if not hardware.cuda_packages:
        raise SglEagleError(
            f"found {found}, but not SGLang's CUDA packages. Install the [cuda] extra "
            '(pip install ".[cuda]" in the checkout), or pass --device cpu.'
        )
    return False, f"CUDA, on a machine with {found}"


def _drafter(options: Options, model: str) -> tuple[str | None, str | None]:
    """The speculative algorithm and its drafter. Some algorithms need no drafter."""
    algorithm = (options.algorithm or "EAGLE3").upper()
    if options.speculation == "off":
        return None, None
    if options.drafter is not None or algorithm != "EAGLE3":
        return algorithm, options.drafter
    if model == DEFAULT_MODEL:
        return algorithm, BUILTIN_DRAFTER
    for flag, given in (
        (f"--speculation {options.speculation}", options.speculation),
        ("--speculative-algorithm EAGLE3", options.algorithm),
        ("--speculative-disable-batch-threshold", options.threshold),
    ):
        if given is not None:
            raise UsageError(f"{flag} needs a drafter for {model}. {_HOW_TO_GET_ONE}")
    return None, None


def _describe_speculation(options: Options, algorithm: str | None, drafter: str | None) -> str:
    if algorithm is None:
        return "off" if options.speculation else f"off, for want of a drafter. {_HOW_TO_GET_ONE}"
    parts = [algorithm]
    if drafter is not None:
        parts.append("the built-in drafter" if drafter == BUILTIN_DRAFTER else f"drafter {drafter}")
    if "--speculative-adaptive" in options.rest:
        parts.append("SGLang's adaptive depth")
    elif algorithm.startswith("EAGLE"):
        depth, topk, _ = draft_shape(options.depth, options.topk, options.width)
        # SGLang's log says so if one of its own settings fixes the depth after all.
        tunes = algorithm == "EAGLE3" and topk == 1 and options.worker != "stock"
        auto = options.speculation == "auto" or (options.speculation is None and tunes)
        parts.append(f"the fastest depth from 0 to {depth}" if auto else f"fixed depth {depth}")
    if (options.topk or 1) > 1:
        parts.append(f"a tree of top-{options.topk}")
    if options.threshold is not None:
        parts.append(f"for batches of up to {options.threshold}")
    if options.worker == "stock":
        parts.append("SGLang's stock worker")
    return ", ".join(parts)


def make_plan(options: Options, hardware: Hardware, tuning: Tuning | None = None) -> Plan:
    """`tuning` needs the model's files, so a first plan goes without it."""
    tuning = tuning or Tuning()
    model = options.model or DEFAULT_MODEL
    on_cpu, device = _device(options, hardware)
    algorithm, drafter = _drafter(options, model)
    settings = {
        "--served-model-name": options.served_model_name or model,
        "--host": options.host,
        "--port": options.port,
        "--device": "cpu" if on_cpu and options.hardware == "cpu" and not options.device else None,
        "--speculative-algorithm": algorithm,
        "--speculative-disable-batch-threshold": options.threshold if algorithm else None,
        "--eagle-speculation": options.speculation if algorithm else None,
        "--eagle-worker": options.worker,
        "--eagle-kernels": options.kernels,
    }
    flags = [f"{name}={value}" for name, value in settings.items() if value is not None]
    return Plan(
        options=replace(options, tp_size=tuning.tp_size or options.tp_size),
        on_cpu=on_cpu,
        model=model,
        drafter=drafter,
        flags=(*flags, *tuning.flags, *options.rest),
        environment=dict(_CPU_ENVIRONMENT) if on_cpu else tuning.environment,
        decisions={
            "model": model,
            "device": device,
            "speculation": _describe_speculation(options, algorithm, drafter),
        },
        tuning=tuning,
    )
