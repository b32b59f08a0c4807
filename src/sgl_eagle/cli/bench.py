"""`sgl-eagle bench sweep | report | kernels`: measure speculation, and report on it."""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sgl_eagle.bench.sweep import servers
from sgl_eagle.bench.sweep.arms import running_arms, started_arms
from sgl_eagle.bench.sweep.machine import at_commits, describe_machine, hub_commits
from sgl_eagle.bench.sweep.replay import Replay, choose_conversations
from sgl_eagle.bench.sweep.results import (
    FILE,
    PromptSet,
    ReplaySettings,
    Results,
    SweepSettings,
    begin_or_resume,
    check_folder,
    load,
)
from sgl_eagle.bench.sweep.runner import Sweep
from sgl_eagle.bench.sweep.schedule import make_groups
from sgl_eagle.bench.sweep.workload import Workload, choose_prompts
from sgl_eagle.cli import bench_kernels
from sgl_eagle.cli.values import comma_list, number
from sgl_eagle.client.prompts import open_text
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.common.formats import exclusive
from sgl_eagle.common.masking import hide_secrets
from sgl_eagle.launch.hardware import detect_hardware
from sgl_eagle.launch.options import DEFAULT_MODEL, parse_options

DEFAULT_ARMS = ["off", "on", "auto"]
DEFAULT_CONCURRENCY = [1, 4, 16, 32]
BUILTIN = "builtin"


def _sweep_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sgl-eagle bench sweep",
        usage="%(prog)s [MODEL] --out DIR [options] [any flag of serve]",
        description="Start a server for each arm, and compare them across concurrency.",
        epilog="Any other flag, such as --drafter or --tp-size, goes to every arm's server.",
        allow_abbrev=False,
    )
    count = number(int, 1, 100_000)

    def add(flag: str, metavar: str, kind: Any, text: str, default: Any = None) -> None:
        text += "" if default is None else " (default: %(default)s)"
        parser.add_argument(flag, metavar=metavar, type=kind, default=default, help=text)

    add("--out", "DIR", Path, "the folder for the results. The same command resumes in it")
    add("--definition", "FILE", Path, "a file of these flags. The command line wins over it")
    add(
        "--arms",
        "A,B",
        comma_list(str),
        "of off, on, auto, copy, stock and stock-adaptive, with settings as in on:depth=2, "
        f"on:threshold=8 or auto:copy=off (default: {','.join(DEFAULT_ARMS)})",
    )
    parser.add_argument(
        "--url",
        action="append",
        metavar="[NAME=]URL",
        help="a running server to measure, in place of --arms. Repeat it to compare with the "
        "first. Its key is --api-key or $SGL_EAGLE_API_KEY",
    )
    add("--depth", "N,N", comma_list(number(int, 1, 64)), "run the arms on and stock at each depth")
    levels = ",".join(map(str, DEFAULT_CONCURRENCY))
    add(
        "--concurrency",
        "N,N",
        comma_list(number(int, 1, 10_000)),
        f"users at once (default: {levels}, or {DEFAULT_CONCURRENCY[-1]} with --request-rate)",
    )
    add(
        "--request-rate",
        "R,R",
        comma_list(number(float, 0.001, 100_000)),
        "requests a second, as Poisson arrivals in an open loop. Arms are compared by latency",
    )
    add(
        "--repeats",
        "N[,N]",
        comma_list(count, unique=False),
        "one count, or one for each level (default: 10 at concurrency 1, falling to 4 at 16)",
    )
    add("--prompts", "FILE", Path, "text, JSON, CSV or Parquet (default: a built-in set)")
    parser.add_argument(
        "--replay",
        nargs="?",
        const=BUILTIN,
        metavar="FILE",
        help="each user plays a logged conversation, turn by turn. With no file, or with "
        f"'{BUILTIN}', they are built-in sessions of a coding agent",
    )
    add("--max-turns", "N", count, "of each replayed conversation (default: all)")
    add("--prompt-column", "NAME", str, "the column or field of the file that holds the prompts")
    add("--max-tokens", "N", count, "the limit of each reply", 64)
    add("--requests-per-user", "N", count, "in each cell (default: 1)")
    add("--temperature", "T,T", comma_list(number(float, 0, 100)), "0 is greedy", "0")
    add("--top-p", "P", number(float, 0.001, 1), "above temperature 0", 1.0)
    add("--context", "N,N", comma_list(number(int, 0, 10**7)), "tokens put before each prompt", "0")
    add("--seed", "N", int, "for the order of prompts, and for sampling", 0)
    add("--warmup-tokens", "N", count, "the limit of each warm-up reply", 24)
    add("--side-by-side", "N", count, "servers up at once; 1 runs in turn (default: all that fit)")
    add("--timeout", "SECONDS", number(float, 0.001, 10**6), "for each request", 600)
    parser.add_argument("--json", action="store_true", help="report as JSON")
    return parser


def _read_definition(path: Path) -> list[str]:
    with open_text(path) as file:
        try:
            words = shlex.split(file.read().replace("\\\n", " "), comments=True)
        except ValueError as error:
            raise UsageError(f"cannot read the flags in {path}: {error}") from None
    if not words:
        raise UsageError(f"--definition {path} holds no flags")
    return words


def _check_combination(arguments: argparse.Namespace) -> None:
    if arguments.replay is not None:
        for flag, given, reason in (
            ("--prompts", arguments.prompts, "give the file to --replay"),
            ("--context", any(arguments.context), "the logged history is the context"),
            (
                "--requests-per-user",
                arguments.requests_per_user,
                "a user sends one request for each turn. Use --max-turns",
            ),
        ):
            if given:
                raise UsageError(f"{flag} does not go with --replay: {reason}.")
    elif arguments.max_turns:
        raise UsageError("--max-turns limits a replayed conversation. Add --replay.")
    own_file = arguments.prompts or arguments.replay not in (None, BUILTIN)
    if arguments.prompt_column is not None and not own_file:
        raise UsageError("--prompt-column needs a file of yours, from --prompts or --replay")
    if arguments.request_rate and len(arguments.concurrency or ()) > 1:
        raise UsageError(
            "--request-rate takes one --concurrency, the most requests in flight. The rates are "
            "the levels, as in --request-rate 1,2,4 --concurrency 32."
        )


def parse_sweep(argv: Sequence[str]) -> tuple[argparse.Namespace, str | None, list[str]]:
    """The sweep's own flags, the model, and the flags for `serve`."""
    parser = _sweep_parser()
    parser.add_argument("--model", "--model-path", help=argparse.SUPPRESS)
    arguments, _ = parser.parse_known_args(argv)
    sources = [_read_definition(arguments.definition)] if arguments.definition else []
    arguments, flags = argparse.Namespace(), []
    for words in [*sources, argv]:
        arguments, rest = parser.parse_known_args(words, arguments)
        if rest and not rest[0].startswith("-"):
            arguments.model = rest.pop(0)
        if rest and not rest[0].startswith("-"):
            parser.error(f"unexpected argument {rest[0]!r}. Lists take commas, as in 1,4,16")
        flags += rest
    if arguments.out is None:
        parser.error("--out DIR is required")
    _check_combination(arguments)
    arguments.requests_per_user = arguments.requests_per_user or 1
    if arguments.concurrency is None:
        arguments.concurrency = DEFAULT_CONCURRENCY[-1 if arguments.request_rate else 0 :]
    return arguments, arguments.model, flags


def _repeats(given: list[int] | None, levels: list[int]) -> list[int]:
    if given is None:
        # A cell with few users is quick and has few prompts, so it gets more repeats.
        return [max(4, round(10 / users**0.33)) for users in levels]
    if len(given) not in (1, len(levels)):
        raise UsageError(f"--repeats needs one count, or one for each of the {len(levels)} levels")
    return given * len(levels) if len(given) == 1 else given


def _levels(arguments: argparse.Namespace) -> list[tuple[int, float, int]]:
    """Each level's concurrency, request rate and repeats, from the lightest load up."""
    rates = arguments.request_rate or [0] * len(arguments.concurrency)
    users = arguments.concurrency * (len(rates) if arguments.request_rate else 1)
    return sorted(zip(users, rates, _repeats(arguments.repeats, users), strict=True))


def read_settings(
    arguments: argparse.Namespace, model: str | None, flags: list[str], prompts: PromptSet
) -> SweepSettings:
    if arguments.url:
        key = argparse.ArgumentParser(add_help=False)
        key.add_argument("--api-key")
        unused = key.parse_known_args(flags)[1]
        unused += ["--arms"] * bool(arguments.arms) + ["--depth"] * bool(arguments.depth)
        if unused:
            flag = unused[0].partition("=")[0]
            raise UsageError(f"{flag} does not go with --url, whose servers already run")
        arms = running_arms(arguments.url)
    else:
        arms = started_arms(arguments.arms or DEFAULT_ARMS, arguments.depth or ())
        model = model or parse_options(flags).model or DEFAULT_MODEL
    levels = _levels(arguments)
    return SweepSettings(
        model=model,
        arms=arms,
        serve_flags=[] if arguments.url else hide_secrets(flags),
        prompts=prompts,
        replay=None if arguments.replay is None else ReplaySettings(max_turns=arguments.max_turns),
        concurrency=[users for users, _, _ in levels],
        request_rate=[rate for _, rate, _ in levels if rate],
        repeats=[repeats for _, _, repeats in levels],
        requests_per_user=arguments.requests_per_user,
        max_tokens=arguments.max_tokens,
        warmup_tokens=min(arguments.warmup_tokens, arguments.max_tokens),
        temperature=sorted(arguments.temperature),
        top_p=arguments.top_p,
        context=sorted(arguments.context),
        seed=arguments.seed,
    )


def read_workload(
    arguments: argparse.Namespace, model: str | None, flags: list[str]
) -> Workload | Replay:
    seed, column = arguments.seed, arguments.prompt_column
    if arguments.replay is None:
        prompts, chosen = choose_prompts(arguments.prompts, seed, column, arguments.out)
        return Workload(read_settings(arguments, model, flags, chosen), prompts)
    path = None if arguments.replay == BUILTIN else Path(arguments.replay)
    needed = max(users * repeats for users, _, repeats in _levels(arguments))
    conversations, chosen = choose_conversations(path, seed, needed, arguments.max_turns, column)
    return Replay(read_settings(arguments, model, flags, chosen), conversations)


def _sweep(argv: Sequence[str]) -> int:
    arguments, model, flags = parse_sweep(argv)
    out = arguments.out
    check_folder(out)
    workload = read_workload(arguments, model, flags)
    settings, api_key = workload.settings, parse_options(flags).api_key
    hardware, names = detect_hardware(), [arm.name for arm in settings.arms]
    plans, commits, side_by_side = {}, {}, arguments.side_by_side
    if not arguments.url:
        users, sampled = max(settings.concurrency), any(settings.temperature)
        serve = [f"--model-path={settings.model}", *flags]
        plans = servers.plan_arms(settings.arms, serve, users, sampled, hardware)
        commits = hub_commits(list(plans.values()))
        plans = {arm: at_commits(plan, commits) for arm, plan in plans.items()}
        side_by_side = side_by_side or servers.room_for(plans[names[0]], hardware)
    side_by_side = side_by_side or len(names)
    with exclusive(out / FILE):
        fresh = Results(
            settings=settings,
            machine=describe_machine(hardware, list(plans.values()), commits),
            groups=make_groups(names, side_by_side),
            interleaved=side_by_side > 1,
        )
        results = begin_or_resume(out, fresh, keep_groups=arguments.side_by_side is None)
        try:
            Sweep(out, results, workload, hardware, plans, api_key, arguments.timeout).run()
        except KeyboardInterrupt:
            say("stopped. Finished cells are saved, and the same command resumes.")
            raise
        _report(results, out, arguments.json)
    if failed := sum(cell.failed for cell in results.cells):
        raise SglEagleError(f"{failed} requests failed. The report says why.")
    return 0


def _report(results: Results, folder: Path, as_json: bool) -> None:
    from sgl_eagle.bench.report.render import (  # matplotlib takes a second to import.
        PAGE,
        SweepReport,
    )

    if not results.cells:
        raise SglEagleError(f"{folder / FILE} has no finished cell yet. Run the sweep again.")
    report = SweepReport(results)
    text = json.dumps(report.data(), indent=2) if as_json else report.text()
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), flush=True)
    report.write(folder)
    say(f"wrote {folder / PAGE}")


def _redraw(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="sgl-eagle bench report", description="Draw a sweep's report again from its results."
    )
    parser.add_argument("folder", metavar="DIR", type=Path, help="the sweep's --out")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    arguments = parser.parse_args(argv)
    folder = arguments.folder.parent if arguments.folder.name == FILE else arguments.folder
    _report(load(folder), folder, arguments.json)
    return 0


_STEPS = {
    "sweep": (_sweep, "compare speculation on and off across concurrency"),
    "report": (_redraw, "draw a sweep's report again"),
    "kernels": (bench_kernels.run, "time the Triton kernels, or without a GPU compile them"),
}


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="sgl-eagle bench", description="Measure speculation.")
    steps = parser.add_subparsers(dest="step", required=True)
    for name, (_, summary) in _STEPS.items():
        steps.add_parser(name, help=summary)
    return _STEPS[parser.parse_args(argv[:1]).step][0](argv[1:])
