"""From options to a server that is ready to start. The quickest checks come first."""

import dataclasses
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from sgl_eagle.checkpoint.builtin import builtin_drafter
from sgl_eagle.checkpoint.loader import admit, served_folder
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import ReportedError, UsageError
from sgl_eagle.common.models import Model, has_weights
from sgl_eagle.launch.hardware import Hardware, detect_hardware
from sgl_eagle.launch.health import local_url
from sgl_eagle.launch.model_specs import read_model_spec
from sgl_eagle.launch.nodes import named_node
from sgl_eagle.launch.options import BUILTIN_DRAFTER, Options
from sgl_eagle.launch.plan import Plan, make_plan
from sgl_eagle.launch.preflight import cautions, check_memory, check_port
from sgl_eagle.launch.profiles import Tuning, tune
from sgl_eagle.launch.server import Server, entry_command, tree_environment
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree


def try_flags(tree: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """Run SGLang's argument parser alone. It prints its own errors and help."""
    command = entry_command("parse", arguments)
    status = subprocess.run(command, env=tree_environment(tree, environment)).returncode
    if status != 0:
        raise ReportedError(status)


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


@dataclasses.dataclass(frozen=True)
class Launch:
    plan: Plan
    tree: Path
    arguments: list[str]
    # Each is a topic and a sentence.
    remarks: list[tuple[str, str]]


def _named_models(plan: Plan) -> dict[str, Model]:
    options = plan.options
    models = {"model": Model(plan.model, "model", options.revision, options.download_dir)}
    if plan.drafter not in (None, BUILTIN_DRAFTER):
        models["drafter"] = Model(
            str(plan.drafter), "drafter", options.drafter_revision, options.download_dir
        )
    return models


def _tuning(plan: Plan, hardware: Hardware, folders: dict[str, Path]) -> Tuning | None:
    options = plan.options
    if plan.on_cpu or not (options.device or "cuda").startswith("cuda"):
        return None
    eagle3 = "drafter" in folders and (options.algorithm or "EAGLE3").upper() == "EAGLE3"
    drafter = read_model_spec(folders["drafter"]) if eagle3 else None
    return tune(options, hardware, read_model_spec(folders.get("model")), drafter, os.environ)


def _hardware(options: Options) -> Hardware:
    found = detect_hardware()
    return named_node(options.hardware, found, options.dry_run) if options.hardware else found


def resolve(options: Options) -> Launch:
    """A dry run downloads no weights, binds no port and leaves its remarks to the caller."""
    remarks: list[tuple[str, str]] = []

    def remark(topic: str, *sentences: str) -> None:
        for sentence in sentences:
            remarks.append((topic, sentence))
            if not options.dry_run:
                say(f"{topic + ':':<12} {sentence}")

    hardware = _hardware(options)
    plan = make_plan(options, hardware)
    if not options.dry_run:
        check_port(options.host, options.port)
    models = _named_models(plan)
    ours = {role: model for role, model in models.items() if not model.left_to_sglang}
    at_hand = {role: has_weights(model.locate()) for role, model in ours.items()}

    source = find_source(options.sglang)
    tree = patched_tree(source)
    for topic, decision in {**plan.decisions, "SGLang": f"{source.version}, patched"}.items():
        remark(topic, decision)
    if not all(at_hand.values()) and not options.dry_run:
        # A download can take hours, so a mistyped flag must not wait for it.
        try_flags(tree, plan.arguments(plan.model, None), plan.environment)

    weights = options.load_format != "dummy" and not options.dry_run
    # The drafter comes first, so that a wrong one does not wait for the target's download.
    folders = {"drafter": ours["drafter"].fetch(weights=weights)} if "drafter" in ours else {}
    if folders and (weights or (options.dry_run and at_hand["drafter"])):
        options, folders["drafter"] = _checked(options, folders["drafter"], models["model"])
    elif folders and options.dry_run:
        remark("note", "the drafter's weights are not here. Their check may add flags at start.")
    if "model" in ours:
        folders["model"] = ours["model"].fetch(weights=weights)
    if plan.drafter == BUILTIN_DRAFTER and options.dry_run and not at_hand.get("model"):
        remark("note", "the built-in drafter's folder is made at start, from the model's weights.")
    elif plan.drafter == BUILTIN_DRAFTER:
        builtin = builtin_drafter(folders.get("model", Path(plan.model)))
        options, folders["drafter"] = _checked(options, builtin, models["model"])

    announced, plan = plan.decisions["speculation"], make_plan(options, hardware)
    if plan.decisions["speculation"] != announced:
        remark("speculation", plan.decisions["speculation"])
    if tuning := _tuning(plan, hardware, folders):
        plan = make_plan(options, hardware, tuning)
        remark("profile", str(tuning.profile))
        remark("setting", *(setting.explain() for setting in tuning.settings))
    check_memory(plan, hardware, list(folders.values()))
    remark("warning", *plan.tuning.cautions, *cautions(plan, hardware, folders.get("model")))

    paths = {role: str(folder) for role, folder in folders.items()}
    if options.dry_run:  # By its name, SGLang would download what is missing.
        paths |= {role: ours[role].name for role, here in at_hand.items() if not here}
    arguments = plan.arguments(paths.get("model", plan.model), paths.get("drafter", plan.drafter))
    return Launch(plan, tree, arguments, remarks)


def prepare(options: Options, environment: Mapping[str, str] | None = None) -> tuple[Plan, Server]:
    if options.dry_run:
        raise UsageError("--dry-run goes only with `sgl-eagle serve`")
    launch = resolve(options)
    environment = {**launch.plan.environment, **(environment or {})}
    return launch.plan, Server(launch.tree, launch.arguments, environment, local_url(options))
