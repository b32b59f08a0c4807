"""`sgl-eagle drafter train` and `eval`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from sgl_eagle.checkpoint.target_layers import add_convention_flag
from sgl_eagle.common.errors import UsageError
from sgl_eagle.common.models import read_config
from sgl_eagle.common.settings import add_flags, read_flags
from sgl_eagle.launch.options import BUILTIN_DRAFTER
from sgl_eagle.train.settings import TrainSettings

STEPS = ("train", "eval")
_DRAFTER = f"a folder, a Hugging Face id or `{BUILTIN_DRAFTER}`"
_MAX_DEPTH = 64


def _mix(text: str) -> list[float]:
    try:
        mix = [float(part) for part in text.split(",")]
    except ValueError:
        mix = []
    if not any(mix) or not all(0 <= passes < math.inf for passes in mix):
        raise argparse.ArgumentTypeError(f"expected numbers such as 1,0.5, not all 0: {text}")
    return mix


def add_steps(steps: Any) -> None:
    """`steps` is the subparsers of `sgl-eagle drafter`."""

    def step(name: str, summary: str) -> argparse.ArgumentParser:
        return steps.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = step("train", "train a drafter on hidden states, or resume")
    evaluate = step("eval", "predict a drafter's accept length from hidden states")
    evaluate.add_argument("drafter", metavar="DRAFTER", help=_DRAFTER)
    evaluate.add_argument("--depth", type=int, default=3, help="drafts per round (default: 3)")
    train.add_argument("--out", type=Path, required=True, help="the drafter's folder")
    train.add_argument("--init", metavar="DRAFTER", help=f"fine-tune this: {_DRAFTER}")
    for parser in (train, evaluate):
        parser.add_argument("states", type=Path, nargs="+", help="outputs of extract")
        parser.add_argument(
            "--target", metavar="MODEL", help="a folder or a Hugging Face id (default: the states')"
        )
        parser.add_argument("--json", action="store_true", help="report as JSON")
        add_convention_flag(parser)
    train.add_argument(
        "--mix",
        type=_mix,
        metavar="N,N",
        help="each folder's passes per epoch; 0 holds it out whole (default: 1 each)",
    )
    add_flags(train, TrainSettings, metavar="N")


def _train(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, TrainSettings)
    states, out, init = arguments.states, arguments.out, arguments.init
    mix = arguments.mix or [1.0] * len(states)
    if len(mix) != len(states):
        raise UsageError(f"--mix has {len(mix)} numbers, for {len(states)} folders of states")
    if init is not None and settings.mlp_width:
        raise UsageError("--init keeps its drafter's sizes, so drop --mlp-width")
    # `train.run` imports torch, which --help and a usage error should not wait for.
    from sgl_eagle.train.run import TrainJob, train

    rates = train(
        TrainJob(states, mix, out, settings, arguments.target, init, arguments.convention)
    )
    if rates and arguments.json:
        record = read_config(out)["training"]
        figures = {key: record[key] for key in ("held_out_accept_length", "steps")}
        print(json.dumps({"drafter": str(out), "held_out_acceptance": rates, **figures}))
    elif rates:
        print(f"Wrote {out}. Next: sgl-eagle serve MODEL --drafter {out}")


def _as_text(result: dict[str, Any]) -> str:
    lines = [
        f"accept length {result['accept_length']:.3f} at depth {result['depth']}, over "
        f"{result['rounds']} rounds in {result['samples']} samples",
        f"the drafter's vocabulary covers {result['vocabulary_coverage']:.1%} of the responses",
        "",
        "position  accepted  accept length at this depth",
    ]
    positions = zip(result["acceptance_by_position"], result["accept_length_by_depth"], strict=True)
    for position, (rate, length) in enumerate(positions, 1):
        lines.append(f"{position:>8}  {rate:>8.1%}  {length:>13.3f}")
    lines += ["", "      context    rounds  accept length"]
    for row in result["by_context"]:
        span = f"{row['from']}-{row['to']}"
        lines.append(f"{span:>13}  {row['rounds']:>8}  {row['accept_length']:>13.3f}")
    return "\n".join(lines)


def _eval(arguments: argparse.Namespace) -> None:
    if not 1 <= arguments.depth <= _MAX_DEPTH:
        raise UsageError(f"--depth must be from 1 to {_MAX_DEPTH}: {arguments.depth}")
    from sgl_eagle.train.evaluate import evaluate

    result = evaluate(
        arguments.drafter, arguments.states, arguments.target, arguments.depth, arguments.convention
    ).as_json()
    print(json.dumps(result) if arguments.json else _as_text(result))


def run(arguments: argparse.Namespace) -> int:
    (_train if arguments.step == "train" else _eval)(arguments)
    return 0
