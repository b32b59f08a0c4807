"""The servers that a sweep starts: their plans, how many fit at once, and running one."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from sgl_eagle.bench.sweep.arms import STOCK
from sgl_eagle.bench.sweep.results import Arm, Memory, Start
from sgl_eagle.common.errors import ReportedError, SglEagleError, UsageError
from sgl_eagle.common.models import count_parameters
from sgl_eagle.launch.hardware import GB, Hardware
from sgl_eagle.launch.nodes import hardware_for
from sgl_eagle.launch.options import Options, parse_options
from sgl_eagle.launch.plan import Plan, make_plan, target_model
from sgl_eagle.launch.preflight import free_port
from sgl_eagle.launch.prepare import make_server

# On a CPU: Python, torch and SGLang in each process, and the default KV cache once it has filled.
_CPU_SERVER = 3 * GB
_CPU_RANK = 1 * GB


def _check_flags(given: Options) -> None:
    private = "each server gets a private address. To measure one that runs, use --url"
    for flag, found, reason in (
        ("--speculation", given.speculation, "the arms set it. Use --arms"),
        ("--worker", given.worker, "the arms set it. Use --arms stock"),
        ("--speculative-adaptive", "--speculative-adaptive" in given.rest, "use --arms"),
        ("--host", given.host != Options.host, private),
        ("--port", given.port != Options.port, private),
        ("--ssl-certfile", given.ssl_certfile, private),
        ("--nnodes", given.nnodes > 1, "start the servers yourself, and use --url"),
    ):
        if found:
            raise UsageError(f"{flag} does not go with a sweep: {reason}.")


def plan_arms(
    arms: Sequence[Arm], flags: Sequence[str], users: int, sampled: bool, hardware: Hardware
) -> dict[str, Plan]:
    """Every arm's launch plan, so that a bad arm is refused before any has run."""
    given = parse_options(flags)
    _check_flags(given)
    # SGLang's own worker would stop at 48 requests. The user's flags come later, and win.
    defaults = {"--max-running-requests": users, "--log-level": "warning"}
    shared = [f"{flag}={value}" for flag, value in defaults.items()]
    shared.append("--enable-cache-report")  # A reply then tells no hit from no report.
    plans = {}
    for arm in arms:
        plans[arm.name] = plan = make_plan(parse_options([*shared, *flags, *arm.flags]), hardware)
        if STOCK in arm.flags and sampled and plan.on_cpu:
            raise UsageError(
                f"arm {arm.name} cannot run above temperature 0 on a CPU: SGLang's own worker "
                "would decode greedily without saying so. Drop the arm or the temperature."
            )
        if STOCK in arm.flags and given.threshold is not None:
            raise UsageError(
                f"arm {arm.name} takes no threshold. Give it to one arm: "
                f"--arms on:threshold={given.threshold},{arm.name}"
            )
    return plans


def _gpu_slots(options: Options, hardware: Hardware) -> list[int]:
    """The first GPU of each place where a server fits. Empty if the user placed it."""
    if "--base-gpu-id" in options.sglang_flags or "--gpu-id-step" in options.sglang_flags:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = len(visible.split(",")) if visible else len(hardware.gpus)
    each = max(1, options.tp_size * options.pp_size * options.dp_size)
    return list(range(0, gpus - each + 1, each))


def room_for(plan: Plan, hardware: Hardware) -> int:
    """How many such servers fit side by side."""
    options = plan.options
    if not plan.on_cpu:
        return max(1, len(_gpu_slots(options, hardware)))
    model = target_model(options)
    if model.left_to_sglang:
        return 1
    parameters = count_parameters(model.fetch(weights=options.load_format != "dummy"))
    # The drafter and the packed copies for the GEMMs add half to the 2 or 4 bytes of a parameter.
    weights = parameters * (3 if options.half_precision else 6)
    return max(1, hardware.free_memory // (weights + _CPU_SERVER + _CPU_RANK * options.tp_size))


def _memory(root: psutil.Process) -> Memory:
    rss = pss = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                info = process.memory_full_info()
                rss, pss = rss + info.rss, pss + info.pss
    return Memory(rss_gb=round(rss / GB, 2), pss_gb=round(pss / GB, 2))


def log_path(folder: Path, arm: str) -> Path:
    return folder / "logs" / f"{re.sub(r'[:=]', '-', arm)}.log"


@dataclass(frozen=True)
class Started:
    url: str
    record: Start


@contextlib.contextmanager
def start(arm: str, plan: Plan, slot: int, hardware: Hardware, folder: Path) -> Iterator[Started]:
    """The server ends with the block, or with this process however that ends."""
    slots = [] if plan.on_cpu else _gpu_slots(plan.options, hardware)
    placement = [f"--base-gpu-id={slots[slot % len(slots)]}"] if slots else []
    path = log_path(folder, arm)
    path.parent.mkdir(exist_ok=True)
    began = time.perf_counter()
    # The memory check needs what is free now, beside the servers that already run.
    hardware_now = hardware_for(plan.options.hardware, dry_run=False)
    server = make_server(plan, hardware_now, port=free_port(), placement=placement)
    others = set(psutil.Process().children())
    with path.open("a", errors="replace") as server.log, server:
        (process,) = set(psutil.Process().children()) - others
        try:
            server.wait_until_ready()
        except ReportedError:
            complaint = path.read_text(errors="replace").rpartition("sgl-eagle: error: ")[2]
            raise UsageError(complaint.strip()) from None
        except SglEagleError as error:
            raise SglEagleError(f"arm {arm}: {error}\nIts log is {path}.") from None
        seconds = round(time.perf_counter() - began, 1)
        record = Start(arm=arm, seconds_to_ready=seconds, memory_when_ready=_memory(process))
        yield Started(server.url, record)
        record.memory_at_end = _memory(process)
