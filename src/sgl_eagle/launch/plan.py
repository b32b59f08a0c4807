"""What is decided from the command line alone: the device, the model and the speculation.

A model's files are read here only to advise a user who has given no drafter.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sgl_eagle.checkpoint.mtp_head import MTP_FLAG, has_mtp_head
from sgl_eagle.checkpoint.published import suggest_drafter
from sgl_eagle.common.draft_shape import COPY_ALGORITHM, draft_shape, wide_depths
from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.common.models import Model, read_config
from sgl_eagle.common.mtp import switches_depth
from sgl_eagle.launch.hardware import Hardware
from sgl_eagle.launch.options import BUILTIN_DRAFTER, COPY_DRAFTER, DEFAULT_MODEL, Options
from sgl_eagle.launch.output import CPU_NOTICES, ROUTINE_NOTICES
from sgl_eagle.launch.profile_rules import BACKEND_FLAGS, DRAFT_BACKEND
from sgl_eagle.memory.model_specs import ModelSpec

EAGLE_ALGORITHMS = ("EAGLE3", "EAGLE", "NEXTN")
OUR_ALGORITHMS = (*EAGLE_ALGORITHMS, COPY_ALGORITHM)
CAPTURE_FLAG = "--enable-return-aux-hidden-states"
_FIXING_FLAGS = (
    *("--speculative-adaptive", "--enable-lora", "--lora-paths", "--enable-hisparse"),
    *("--enable-two-batch-overlap", "--enable-multi-layer-eagle"),
)
_HOW_TO_GET_ONE = "Pass one with --drafter PATH, or make one with `sgl-eagle drafter`."
_COPY_FLAG = f"--drafter {COPY_DRAFTER}"
_HOW_TO_COPY = f"{_COPY_FLAG} needs no download: it drafts by copying from each request's context."
# With no GPU, every process would warn of each GPU feature that it imports.
QUIET_IMPORTS = {"PYTHONWARNINGS": "ignore:Only CUDA,ignore:Triton is not supported"}
_CPU_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    # The server's processes are forked, so what they read at import is set before the first starts.
    "SGL_EAGLE_FORK": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass(frozen=True)
class Plan:
    # As they were parsed.
    options: Options
    on_cpu: bool
    # The model and the drafter as the user names them, which need not be folders.
    model: str
    drafter: str | None
    # SGLang's --speculative-algorithm. None means no speculation.
    algorithm: str | None
    # What was decided, by topic, for the user to read.
    decisions: dict[str, str]

    @property
    def served_name(self) -> str:
        return self.options.served_model_name or self.model

    @property
    def on_cuda(self) -> bool:
        return not self.on_cpu and (self.options.device or "cuda").startswith("cuda")

    @property
    def environment(self) -> dict[str, str]:
        if not self.on_cpu:
            return {}
        return _CPU_ENVIRONMENT | ({} if self.options.debug else QUIET_IMPORTS)

    @property
    def hidden_notices(self) -> tuple[str, ...]:
        if self.options.debug:
            return ()
        return (*ROUTINE_NOTICES, *CPU_NOTICES) if self.on_cpu else ROUTINE_NOTICES

    def arguments(
        self,
        model: str,
        drafter: str | None,
        added: Sequence[str] = (),
        *,
        algorithm: str | None = None,
        port: int | None = None,
    ) -> list[str]:
        """SGLang's command line, from the plan and from what the later steps found.

        Those give the two folders and the `added` flags. The drafter's check may correct the
        algorithm, and a sweep picks each server's port. The user's flags come last, so they win.
        """
        options, algorithm = self.options, algorithm or self.algorithm
        cpu_by_name = self.on_cpu and options.hardware == "cpu" and not options.device
        settings = {
            "--served-model-name": self.served_name,
            "--host": options.host,
            "--port": port or options.port,
            "--device": "cpu" if cpu_by_name else None,
            "--speculative-algorithm": algorithm or _capture_convention(options),
            "--speculative-disable-batch-threshold": options.threshold if algorithm else None,
            "--eagle-speculation": options.speculation if algorithm else None,
            "--eagle-memory-budget": options.speculation_memory if algorithm else None,
            "--eagle-copy-drafts": options.copy_drafts if algorithm else None,
            "--eagle-worker": options.worker,
            "--eagle-kernels": options.kernels,
        }
        return [
            *("--model-path", model),
            *(("--speculative-draft-model-path", drafter) if drafter else ()),
            *(f"{name}={value}" for name, value in settings.items() if value is not None),
            *added,
            *options.rest,
        ]


def _capture_convention(options: Options) -> str | None:
    """A server that returns the auxiliary hidden states names an algorithm, but does not draft."""
    return (options.algorithm or "EAGLE3") if CAPTURE_FLAG in options.sglang_flags else None


def target_model(options: Options) -> Model:
    return Model(options.model or DEFAULT_MODEL, "model", options.revision, options.download_dir)


def drafter_model(plan: Plan) -> Model | None:
    """None if there is no drafter, or it is the built-in one."""
    if plan.drafter is None or plan.drafter == BUILTIN_DRAFTER:
        return None
    return Model(plan.drafter, "drafter", plan.options.drafter_revision, plan.options.download_dir)


def _device(options: Options, hardware: Hardware) -> tuple[bool, str]:
    """Whether to serve on the CPU, and the choice in words."""
    if options.device == "cpu" or (options.device is None and options.hardware == "cpu"):
        return True, "CPU, as asked, with the portable backend"
    if options.device is not None and not options.device.startswith("cuda"):
        return False, f"{options.device}, as asked"
    if not hardware.gpus:
        if options.device is not None:
            cause = hardware.fault or "no NVIDIA GPU was found"
            raise SglEagleError(f"--device {options.device}, but {cause}")
        if hardware.gpu_unopened:
            raise SglEagleError(f"{hardware.fault} To use the CPU, pass --device cpu.")
        return True, "CPU with the portable backend, because no NVIDIA GPU was found"
    found = hardware.describe_gpus()
    if not hardware.cuda_packages:
        raise SglEagleError(
            f"found {found}, but not SGLang's CUDA packages. Install the [cuda] extra "
            '(pip install ".[cuda]" in the checkout), or pass --device cpu.'
        )
    return False, f"CUDA, on a machine with {found}"


def _drafter_advice(model: str, folder: Path | None) -> tuple[bool, str]:
    """Whether the model has an MTP head, and how to speculate. `folder` has its small files."""
    config, head = {}, False
    if folder and (folder / "config.json").is_file():
        config, head = read_config(folder, outer=True), has_mtp_head(folder)
    own = f"Pass {MTP_FLAG} to draft with the model's own MTP head." if head else None
    known = " ".join(filter(None, [own, suggest_drafter(model, config)]))
    return head, f"{known or _HOW_TO_GET_ONE} {_HOW_TO_COPY}"


def describe_no_drafter(model: str, folder: Path | None) -> str:
    head, advice = _drafter_advice(model, folder)
    return f"off. {advice}" if head else f"off, for want of a drafter. {advice}"


def _no_drafter_error(flag: str, target: Model) -> UsageError:
    _, advice = _drafter_advice(target.name, None)
    # The usage is wrong whether or not the model can be had.
    with contextlib.suppress(SglEagleError):
        if not target.left_to_sglang:
            _, advice = _drafter_advice(target.name, target.fetch(weights=False))
    return UsageError(f"{flag} needs a drafter for {target.name}. {advice}")


def _only_copies(options: Options) -> bool:
    """A drafter in a folder named `copy` keeps that name, unless the algorithm says otherwise."""
    algorithm = (options.algorithm or "").upper()
    if algorithm == COPY_ALGORITHM and options.drafter not in (None, COPY_DRAFTER):
        raise UsageError(
            f"--speculative-algorithm {COPY_ALGORITHM} loads no drafter, and --drafter is "
            f"{options.drafter}. Drop the algorithm: a drafter gets copy drafts too."
        )
    if algorithm == COPY_ALGORITHM:
        return True
    if options.drafter != COPY_DRAFTER or Path(COPY_DRAFTER, "config.json").is_file():
        return False
    if algorithm:
        raise UsageError(
            f"{_COPY_FLAG} is an algorithm of its own, and --speculative-algorithm is "
            f"{options.algorithm}. Drop one of the two."
        )
    return True


def _speculation(options: Options, model: str) -> tuple[str | None, str | None]:
    """The speculative algorithm and its drafter. Some algorithms need no drafter."""
    algorithm = (options.algorithm or "EAGLE3").upper()
    if options.speculation == "off":
        return None, None
    if _capture_convention(options):
        if options.drafter or options.speculation:
            flag = "--drafter" if options.drafter else f"--speculation {options.speculation}"
            raise UsageError(f"{CAPTURE_FLAG} serves without drafts. Drop it, or drop {flag}.")
        return None, None
    if _only_copies(options):
        return COPY_ALGORITHM, None
    if options.drafter is not None or algorithm != "EAGLE3":
        return algorithm, options.drafter
    if model == DEFAULT_MODEL:
        return algorithm, BUILTIN_DRAFTER
    for flag, given in (
        (f"--speculation {options.speculation}", options.speculation),
        ("--speculative-algorithm EAGLE3", options.algorithm),
        ("--speculative-disable-batch-threshold", options.threshold),
        ("--speculation-memory", options.speculation_memory),
        ("--copy-drafts on", options.copy_drafts if options.copy_drafts == "on" else None),
    ):
        if given is not None:
            raise _no_drafter_error(flag, target_model(options))
    return None, None


def can_switch_depth(options: Options, algorithm: str, architecture: str | None) -> bool:
    """As far as the flags tell. The server decides, and logs it if the depth is fixed."""
    flags = options.sglang_flags
    if (
        options.worker == "stock"
        or (options.topk or 1) > 1
        or options.pp_size > 1
        or flags.get("--attn-dp-size") not in (None, "1")
        or flags.get("--cuda-graph-backend-prefill") == "full"
        or any(flag in flags for flag in _FIXING_FLAGS)
    ):
        return False
    asked = options.speculation == "auto" or options.threshold is not None
    named = (flags.get(flag) for flag in (*BACKEND_FLAGS, DRAFT_BACKEND))
    always = algorithm in ("EAGLE3", COPY_ALGORITHM)
    return asked or always or switches_depth(architecture, [*filter(None, named)])


def tunes_depth(options: Options, algorithm: str, architecture: str | None) -> bool:
    by_default = can_switch_depth(replace(options, threshold=None), algorithm, architecture)
    return options.speculation == "auto" or (options.speculation is None and by_default)


def why_no_copies(plan: Plan, older: bool = False) -> str | None:
    """What keeps copy drafts off, as far as the flags tell. `older` is for SGLang 0.5.23."""
    options, flags = plan.options, plan.options.sglang_flags
    kernels = options.kernels or ("triton" if plan.on_cuda else "torch")
    obstacles = {
        "--speculation off": plan.algorithm is None,
        "--copy-drafts off": options.copy_drafts == "off",
        f"--speculative-algorithm {plan.algorithm}": plan.algorithm not in OUR_ALGORITHMS,
        f"draft trees (--speculative-eagle-topk {options.topk})": (options.topk or 1) > 1,
        "--worker stock": options.worker == "stock",
        "--enable-multi-layer-eagle": "--enable-multi-layer-eagle" in flags,
        f"pipeline parallelism (--pp-size {options.pp_size})": options.pp_size > 1,
        "--kernels torch on a GPU": not plan.on_cpu and kernels == "torch",
        "SGLang 0.5.23": older,
    }
    if plan.algorithm == COPY_ALGORITHM:
        ranks, role = flags.get("--attn-dp-size"), flags.get("--disaggregation-mode")
        obstacles |= {
            f"attention DP (--attn-dp-size {ranks})": ranks not in (None, "1"),
            f"PD disaggregation (--disaggregation-mode {role})": role not in (None, "null"),
            "LoRA adapters": "--enable-lora" in flags or "--lora-paths" in flags,
            "--enable-return-hidden-states": "--enable-return-hidden-states" in flags,
        }
    return next((name for name, found in obstacles.items() if found), None)


def check_copies(plan: Plan, older: bool = False) -> None:
    """Refuse copy drafts that were asked for and cannot run. The default gives way instead."""
    alone = plan.algorithm == COPY_ALGORITHM
    if (alone or plan.options.copy_drafts == "on") and (obstacle := why_no_copies(plan, older)):
        named = _COPY_FLAG if plan.options.drafter else f"--speculative-algorithm {COPY_ALGORITHM}"
        flag = named if alone else "--copy-drafts on"
        remedy = "Serve with SGLang 1.0.1, or drop the flag" if older else "Drop one of the two"
        raise UsageError(f"{flag} does not work with {obstacle}. {remedy}.")


def wanted_wide_depths(options: Options, algorithm: str, model: ModelSpec) -> list[int]:
    """Those of a server that copies, before its budget is applied."""
    if model.recurrent or not tunes_depth(options, algorithm, model.architecture):
        return []
    depth, _, _ = draft_shape(options.depth, options.topk, options.width)
    return wide_depths(depth, options.width, model.attention == "sparse")


def describe_copies(options: Options, obstacle: str | None, wide: Sequence[int]) -> str:
    if obstacle:
        return "off, as asked" if options.copy_drafts == "off" else f"off, because of {obstacle}"
    if "--speculative-adaptive" in options.sglang_flags:
        return "on, in rounds as wide as SGLang's adaptive depth makes them"
    depth, _, _ = draft_shape(options.depth, options.topk, options.width)
    return f"on; the widest round verifies {max(wide, default=depth) + 1} tokens a request"


def describe_speculation(
    options: Options, algorithm: str | None, drafter: str | None, architecture: str | None = None
) -> str:
    """`architecture` is the model's, once its config has been read."""
    if _capture_convention(options):
        return "off, as the server returns hidden states"
    if algorithm is None:
        model = target_model(options).name
        return "off" if options.speculation else describe_no_drafter(model, None)
    parts = [algorithm]
    if drafter is not None:
        parts.append("the built-in drafter" if drafter == BUILTIN_DRAFTER else f"drafter {drafter}")
    elif algorithm in EAGLE_ALGORITHMS:
        parts.append("the model's own MTP head")
    elif algorithm == COPY_ALGORITHM:
        parts.append("copy drafts with no drafter")
    if "--speculative-adaptive" in options.rest:
        parts.append("SGLang's adaptive depth")
    elif algorithm in OUR_ALGORITHMS:
        depth, _, _ = draft_shape(options.depth, options.topk, options.width)
        auto = tunes_depth(options, algorithm, architecture)
        parts.append(f"the fastest depth from 0 to {depth}" if auto else f"fixed depth {depth}")
    if (options.topk or 1) > 1:
        parts.append(f"a tree of top-{options.topk}")
    if options.threshold is not None:
        parts.append(f"for batches of up to {options.threshold}")
    if options.worker == "stock":
        parts.append("SGLang's stock worker")
    return ", ".join(parts)


def make_plan(options: Options, hardware: Hardware) -> Plan:
    model = options.model or DEFAULT_MODEL
    on_cpu, device = _device(options, hardware)
    algorithm, drafter = _speculation(options, model)
    decisions = {
        "model": model,
        "device": device,
        "speculation": describe_speculation(options, algorithm, drafter),
    }
    plan = Plan(options, on_cpu, model, drafter, algorithm, decisions)
    check_copies(plan)
    return plan
