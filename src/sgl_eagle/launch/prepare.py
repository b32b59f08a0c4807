"""From options to a server that is ready to start. The quickest checks come first."""

import dataclasses
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from sgl_eagle.console import say
from sgl_eagle.drafter.builtin import builtin_drafter
from sgl_eagle.drafter.handover import admit, served_folder
from sgl_eagle.errors import ReportedError
from sgl_eagle.launch.hardware import detect_hardware
from sgl_eagle.launch.options import BUILTIN_DRAFTER, Options
from sgl_eagle.launch.plan import Plan, make_plan
from sgl_eagle.launch.preflight import check_memory, check_port
from sgl_eagle.launch.server import Server, entry_command, tree_environment
from sgl_eagle.models import Model, has_weights
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree


def try_flags(tree: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """Run SGLang's argument parser alone. It prints its own errors and help."""
    command = entry_command("parse", arguments)
    status = subprocess.run(command, env=tree_environment(tree, environment)).returncode
    if status != 0:
        raise ReportedError(status)


def _url(options: Options) -> str:
    host = options.host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{options.port}"


def _checked(options: Options, drafter: Path, target: Model) -> tuple[Options, Path]:
    """The options and the folder with which SGLang runs this drafter as it was trained."""
    algorithm = (options.algorithm or "EAGLE3").upper()
    if algorithm not in ("EAGLE3", "EAGLE", "NEXTN"):
        return options, drafter
    report = admit(drafter, target, options.convention, eagle3=algorithm == "EAGLE3")
    if report.layout is None:
        return options, drafter
    if algorithm != "EAGLE3":
        say(f"{'note:':<12} it is an EAGLE-3 drafter, so it runs as EAGLE3, not {algorithm}.")
    rest = (*report.flags, *options.rest)
    return dataclasses.replace(options, algorithm="EAGLE3", rest=rest), served_folder(report)


def prepare(options: Options, environment: Mapping[str, str] | None = None) -> tuple[Plan, Server]:
    hardware = detect_hardware()
    plan = make_plan(options, hardware)
    environment = {**plan.environment, **(environment or {})}
    check_port(options.host, options.port)

    models = {"model": Model(plan.model, "model", options.revision, options.download_dir)}
    if plan.drafter not in (None, BUILTIN_DRAFTER):
        models["drafter"] = Model(
            str(plan.drafter), "drafter", options.drafter_revision, options.download_dir
        )
    ours = {role: model for role, model in models.items() if not model.left_to_sglang}
    at_hand = [has_weights(model.locate()) for model in ours.values()]

    source = find_source(options.sglang)
    tree = patched_tree(source)
    for topic, decision in {**plan.decisions, "SGLang": f"{source.version}, patched"}.items():
        say(f"{topic + ':':<12} {decision}")
    if not all(at_hand):
        # A download can take hours, so a mistyped flag must not wait for it.
        try_flags(tree, plan.arguments(plan.model, None), environment)

    weights = options.load_format != "dummy"
    # The drafter comes first, so that a wrong one does not wait for the target's download.
    folders = {"drafter": ours["drafter"].fetch(weights=weights)} if "drafter" in ours else {}
    if folders and weights:
        options, folders["drafter"] = _checked(options, folders["drafter"], models["model"])
    if "model" in ours:
        folders["model"] = ours["model"].fetch(weights=weights)
    check_memory(plan, hardware, list(folders.values()))
    if plan.drafter == BUILTIN_DRAFTER:
        builtin = builtin_drafter(folders.get("model", Path(plan.model)))
        options, folders["drafter"] = _checked(options, builtin, models["model"])
    announced, plan = plan.decisions["speculation"], make_plan(options, hardware)
    if plan.decisions["speculation"] != announced:
        say(f"speculation: {plan.decisions['speculation']}")
    paths = {role: model.name for role, model in models.items()}
    paths |= {role: str(folder) for role, folder in folders.items()}
    arguments = plan.arguments(paths["model"], paths.get("drafter"))
    return plan, Server(tree, arguments, environment, _url(options))
