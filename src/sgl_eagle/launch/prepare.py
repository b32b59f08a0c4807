"""The steps from options to a server that is ready to start.

Every refusal that the models' small files allow comes before the first byte of weights is fetched.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from sgl_eagle.checkpoint.builtin import SHIPPED, builtin_drafter, require_builtin_target
from sgl_eagle.checkpoint.loader import (
    require_fitting_config,
    require_good_drafter,
    served_folder,
    target_config,
)
from sgl_eagle.common.console import say
from sgl_eagle.common.draft_shape import COPY_ALGORITHM
from sgl_eagle.common.errors import UsageError
from sgl_eagle.common.models import Model, has_weights
from sgl_eagle.launch.fit.check import Fit, check_weights, make_fit
from sgl_eagle.launch.fit.defaults import Defaults
from sgl_eagle.launch.hardware import Hardware
from sgl_eagle.launch.health import local_url
from sgl_eagle.launch.nodes import hardware_for
from sgl_eagle.launch.options import BUILTIN_DRAFTER, Options
from sgl_eagle.launch.plan import (
    CAPTURE_FLAG,
    EAGLE_ALGORITHMS,
    OUR_ALGORITHMS,
    Plan,
    check_copies,
    describe_copies,
    describe_no_drafter,
    describe_speculation,
    drafter_model,
    make_plan,
    target_model,
    wanted_wide_depths,
    why_no_copies,
)
from sgl_eagle.launch.preflight import check_cpu_memory, check_driver, check_port, launch_warnings
from sgl_eagle.launch.profiles import LaunchProfile, select_profile
from sgl_eagle.launch.server import Server, try_flags
from sgl_eagle.memory.model_specs import read_model_spec
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree


@dataclass(frozen=True)
class Launch:
    """SGLang's command, complete, and the reasons for it."""

    tree: Path
    arguments: list[str]
    environment: dict[str, str]
    profile: LaunchProfile
    fit: Fit
    # Each is a topic and a sentence.
    remarks: list[tuple[str, str]]


@dataclass(frozen=True)
class _FetchedDrafter:
    # None if there is no drafter, or none on this machine.
    folder: Path | None
    # The algorithm and the flags with which SGLang runs the drafter as it was trained.
    algorithm: str | None
    flags: tuple[str, ...] = ()
    # Whether its weights are still to be fetched and checked.
    pending: bool = False


class _Remarks:
    """What the user is told, once. A real start prints as it goes, as a step may take hours."""

    def __init__(self, printed: bool) -> None:
        self.all: list[tuple[str, str]] = []
        self._printed = printed

    def has(self, topic: str) -> bool:
        return any(topic == each for each, _ in self.all)

    def add(self, topic: str, *sentences: str) -> None:
        for sentence in sentences:
            if (topic, sentence) in self.all:
                continue
            self.all.append((topic, sentence))
            if self._printed:
                say(f"{topic + ':':<12} {sentence}")


def _lacks_weights(model: Model | None) -> bool:
    """Whether we would have to download the weights."""
    return model is not None and not model.left_to_sglang and not has_weights(model.locate())


def _wants_weights(options: Options) -> bool:
    return options.load_format != "dummy" and not options.dry_run


def _check_drafter(plan: Plan, folder: Path) -> _FetchedDrafter:
    """Refuse a faulty EAGLE-3 drafter. Any other kind goes to SGLang as it is."""
    if plan.algorithm not in EAGLE_ALGORITHMS:
        return _FetchedDrafter(folder, plan.algorithm)
    report = require_good_drafter(
        folder, target_model(plan.options), plan.options.convention, plan.algorithm == "EAGLE3"
    )
    if report.layout is None:
        return _FetchedDrafter(folder, plan.algorithm)
    if plan.algorithm != "EAGLE3":
        say(f"{'note:':<12} it is an EAGLE-3 drafter, so it runs as EAGLE3, not {plan.algorithm}.")
    return _FetchedDrafter(served_folder(report), "EAGLE3", tuple(report.flags))


def _check_drafter_config(plan: Plan, folder: Path, remarks: _Remarks) -> _FetchedDrafter:
    """As `_check_drafter`, for a drafter whose weights are not here."""
    options = plan.options
    drafter = _FetchedDrafter(folder, plan.algorithm, pending=_wants_weights(options))
    if plan.algorithm not in EAGLE_ALGORITHMS:
        return drafter
    report = require_fitting_config(
        folder, target_model(options), options.convention, plan.algorithm == "EAGLE3"
    )
    if not drafter.pending:  # Otherwise the whole check will say the same.
        remarks.add("warning", *(f"the drafter: {warning}" for warning in report.warnings))
    if options.dry_run:
        remarks.add("note", "the drafter's weights are not here, so only its config is checked.")
    if report.layout is None:
        return drafter
    return replace(drafter, algorithm="EAGLE3", flags=tuple(report.flags))


def _inspect_drafter(plan: Plan, model: Path | None, remarks: _Remarks) -> _FetchedDrafter:
    """The drafter, checked as far as it can be with no weights downloaded."""
    options, named = plan.options, drafter_model(plan)
    if plan.drafter == BUILTIN_DRAFTER:
        require_builtin_target(plan.model, target_config(target_model(options)))
        if not options.dry_run:
            return _FetchedDrafter(SHIPPED, "EAGLE3", pending=True)
        if model and has_weights(model):
            return _check_drafter(plan, builtin_drafter(model))
        note = "the built-in drafter's folder is made at start, from the model's weights."
        remarks.add("note", note)
    if named is None or named.left_to_sglang:
        return _FetchedDrafter(None, plan.algorithm)
    on_disk = named.is_folder and _wants_weights(options)
    folder = named.fetch(weights=on_disk)
    if on_disk or (options.dry_run and has_weights(folder)):
        return _check_drafter(plan, folder)
    return _check_drafter_config(plan, folder, remarks)


def _download(plan: Plan, drafter: _FetchedDrafter) -> tuple[Path | None, _FetchedDrafter]:
    """The model's folder, unless SGLang fetches it, and the drafter after its whole check."""
    target, named = target_model(plan.options), drafter_model(plan)
    # The drafter comes first, so that a faulty one does not wait for the target's download.
    if drafter.pending and named:
        drafter = _check_drafter(plan, named.fetch())
    model = None if target.left_to_sglang else target.fetch(weights=_wants_weights(plan.options))
    if drafter.pending:
        drafter = _check_drafter(plan, builtin_drafter(model or Path(plan.model)))
    return model, drafter


def _fit(
    plan: Plan,
    hardware: Hardware,
    model: Path | None,
    drafter: _FetchedDrafter,
    placement: Sequence[str],
    remarks: _Remarks,
    older: bool,
) -> tuple[LaunchProfile, Fit]:
    """Select the profile, and refuse a launch that cannot fit. The small files are enough.

    `older` is for SGLang 0.5.23.
    """
    profile, fit = LaunchProfile(), Fit()
    if drafter.algorithm != plan.algorithm:
        described = describe_speculation(plan.options, drafter.algorithm, plan.drafter)
        remarks.add("speculation", described)
    if plan.on_cuda:
        profile, fit = _fit_gpus(plan, hardware, model, drafter, placement, older)
    if drafter.algorithm is not None:
        wide = fit.wide_depths
        if fit.plan is None:
            wide = wanted_wide_depths(plan.options, drafter.algorithm, read_model_spec(model))
        remarks.add("copy drafts", describe_copies(plan.options, why_no_copies(plan, older), wide))
    if plan.on_cuda:
        remarks.add("profile", str(profile.name))
        remarks.add("setting", *(setting.explain() for setting in profile.settings))
        if not remarks.has("memory"):
            remarks.add("memory", *fit.lines)
    elif plan.on_cpu:
        check_cpu_memory(plan, hardware, [folder for folder in (drafter.folder, model) if folder])
    remarks.add("warning", *profile.warnings, *fit.warnings)
    remarks.add("warning", *launch_warnings(plan, hardware, model))
    return profile, fit


def _fit_gpus(
    plan: Plan,
    hardware: Hardware,
    model: Path | None,
    drafter: _FetchedDrafter,
    placement: Sequence[str],
    older: bool,
) -> tuple[LaunchProfile, Fit]:
    options, added = plan.options, [*drafter.flags, *placement]
    spec, drafter_spec = read_model_spec(model), read_model_spec(drafter.folder)
    eagle3 = drafter_spec if drafter.folder and drafter.algorithm == "EAGLE3" else None
    only_copies = drafter.algorithm == COPY_ALGORITHM
    profile = select_profile(options, hardware, spec, eagle3, os.environ, added, only_copies)

    flags = options.sglang_flags.followed_by([*profile.flags, *added])
    gpu = max(hardware.gpus, key=lambda gpu: gpu.memory)
    defaults = Defaults(options, flags, gpu, spec, max(profile.tp_size or options.tp_size, 1))
    if reason := check_weights(plan.model, defaults, len(hardware.gpus)):
        return profile, Fit(lines=[f"no plan, because {reason}."])
    if drafter.algorithm and (older or drafter.algorithm not in OUR_ALGORITHMS):
        what = "speculation on SGLang 0.5.23" if older else drafter.algorithm
        return profile, Fit(lines=[f"no plan, because the memory of {what} is not known."])
    # An MTP head that is published apart from its model keeps the whole model's config.
    is_head = drafter_spec.architecture in (spec.architecture, f"{spec.architecture}NextN")
    own_head = plan.drafter is None or (is_head and not eagle3 and spec.latent_size > 0)
    copies = why_no_copies(plan) is None
    fit = make_fit(defaults, drafter.algorithm, None if own_head else drafter_spec, copies)
    return profile.with_request_limit(fit.request_limit) if fit.request_limit else profile, fit


def resolve(
    plan: Plan, hardware: Hardware, port: int | None = None, placement: Sequence[str] = ()
) -> Launch:
    """A dry run downloads no weights, binds no port and leaves its remarks to the caller.

    A sweep runs one plan many times, so it gives each server's port and the flags for its GPUs.
    """
    options, target = plan.options, target_model(plan.options)
    remarks = _Remarks(printed=not options.dry_run)
    if not options.dry_run:
        check_port(options.host, port or options.port)
    model_missing = _lacks_weights(target)
    drafter_missing = _lacks_weights(drafter_model(plan))

    source = find_source(options.sglang)
    tree = patched_tree(source)
    older = Version(source.version).major < 1
    check_copies(plan, older)
    check_driver(plan, hardware, tree)
    on_disk = target.is_folder and _wants_weights(options)
    model = None if target.left_to_sglang else target.fetch(weights=on_disk)

    decisions = dict(plan.decisions)
    captures = CAPTURE_FLAG in options.sglang_flags
    if plan.algorithm is None and options.speculation is None and not captures:
        decisions["speculation"] = describe_no_drafter(plan.model, model)
    elif plan.algorithm is not None:
        architecture = None if older else read_model_spec(model).architecture
        decisions["speculation"] = describe_speculation(
            options, plan.algorithm, plan.drafter, architecture
        )
    for topic, decision in decisions.items():
        remarks.add(topic, decision)
    remarks.add("SGLang", f"{source.version}, patched")

    drafter = _inspect_drafter(plan, model, remarks)
    profile, fit = _fit(plan, hardware, model, drafter, placement, remarks, older)

    if not options.dry_run and (drafter.pending or not on_disk):
        if model_missing or drafter_missing:
            # A download can take hours, so a mistyped flag must not wait for it.
            arguments = plan.arguments(plan.model, None)
            try_flags(tree, arguments, plan.environment, plan.hidden_notices)
        model, drafter = _download(plan, drafter)
        # The weights give exact sizes, and may show that the drafter is of another kind.
        profile, fit = _fit(plan, hardware, model, drafter, placement, remarks, older)

    # A dry run names what it left without weights as the user did, so that SGLang downloads it.
    by_name = model is None or (options.dry_run and model_missing)
    model_path = plan.model if by_name else str(model)
    by_name = drafter.folder is None or (options.dry_run and drafter_missing)
    drafter_path = plan.drafter if by_name else str(drafter.folder)
    added = [*profile.flags, *drafter.flags, *placement]
    arguments = plan.arguments(
        model_path, drafter_path, added, algorithm=drafter.algorithm, port=port
    )
    return Launch(
        tree, arguments, plan.environment | profile.environment, profile, fit, remarks.all
    )


def make_server(
    plan: Plan,
    hardware: Hardware,
    environment: Mapping[str, str] | None = None,
    port: int | None = None,
    placement: Sequence[str] = (),
) -> Server:
    options = plan.options
    if options.dry_run:
        raise UsageError("--dry-run goes only with `sgl-eagle serve`")
    launch = resolve(plan, hardware, port, placement)
    environment = {**launch.environment, **(environment or {})}
    url = local_url(options, port)
    return Server(
        launch.tree, launch.arguments, environment, url, plan.hidden_notices, options.key_variables
    )


def prepare(options: Options, environment: Mapping[str, str] | None = None) -> tuple[Plan, Server]:
    hardware = hardware_for(options.hardware, options.dry_run)
    plan = make_plan(options, hardware)
    return plan, make_server(plan, hardware, environment)
