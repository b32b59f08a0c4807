"""`sgl-eagle drafter generate` and `extract`, the steps that make training data."""

import argparse
import dataclasses
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sgl_eagle.checkpoint.target_layers import FLAG as CONVENTION_FLAG
from sgl_eagle.cli.drafter import hints
from sgl_eagle.cli.values import MODEL_HELP
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError, UsageError
from sgl_eagle.common.masking import hide_secrets
from sgl_eagle.common.models import Model
from sgl_eagle.common.settings import given_flags
from sgl_eagle.datagen.settings import GenerateSettings
from sgl_eagle.launch.options import Options, parse_options
from sgl_eagle.train.settings import TrainSettings


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0: {text}")
    return int(text)


def _numbers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 1,15,28: {text}") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        example = '{"enable_thinking": true}'
        raise argparse.ArgumentTypeError(f"expected a JSON object like {example}: {text}") from None


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", metavar="FILE", type=Path, help="default: the target invents some")
    add("--prompt-column", metavar="NAME", help="the column or field of --prompts that holds them")
    add(
        "--chat-template-kwargs",
        metavar="JSON",
        type=_json_object,
        default={},
        help="such as a thinking switch",
    )
    add(
        "--allow-missing-reasoning",
        action="store_true",
        help="go on although the server does not separate reasoning, or stops giving it",
    )


def check_prompt_flags(arguments: argparse.Namespace) -> None:
    if arguments.prompt_column and not arguments.prompts:
        raise UsageError("--prompt-column names a column of --prompts FILE, so give that too")


def add_generate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="MODEL", help=f"{MODEL_HELP} (default: the model at --url)")
    add("--url", help="ask this OpenAI-compatible server, and start none")
    add("--model", metavar="NAME", help="the model to ask at --url, if there are several")
    add("--api-key", metavar="KEY", help="the server's key (default: $SGL_EAGLE_API_KEY)")
    add_prompt_flags(parser)
    add("--json", action="store_true", help="report as JSON")


def add_states_flags(parser: argparse.ArgumentParser, default_store: str) -> None:
    add = parser.add_argument
    add("--layers", metavar="A,B,C", type=_numbers, help="capture these layers' outputs, from 0")
    add(
        "--store",
        choices=["bf16", "fp8"],
        help=f"fp8 takes half the disk (default: {default_store})",
    )


def add_extract_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", type=Path, help="the output of generate")
    add("--target", metavar="MODEL", help=f"{MODEL_HELP} (default: the corpus's)")
    add_states_flags(parser, default_store="as the folder was begun, or bf16")
    add("--drafter", metavar="PATH", help="capture the layers that this drafter reads")
    add("--samples", metavar="N", type=_count, help="take only the corpus's first N")
    add("--concurrency", type=_count, default=16, help="requests in flight (default: %(default)s)")
    add("--allow-untrainable", action="store_true", help="go on although `train` would refuse")
    add("--dry-run", action="store_true", help="estimate the disk space, and stop")
    add("--json", action="store_true", help="report as JSON")


def server_options(model: str | None, flags: Sequence[str]) -> Options:
    """For the server that a step starts. It takes a free port, unless the flags name one."""
    options = parse_options(["--port=0", *flags])
    if model and options.model not in (None, model) and options.config is None:
        raise UsageError(f"two models given: {model} and --model-path {options.model}")
    return dataclasses.replace(options, model=model or options.model)


def _refuse_server_flags(rest: Sequence[str]) -> None:
    """With --url, only the flags that find the target's tokenizer mean anything."""
    parser = argparse.ArgumentParser(prog="sgl-eagle drafter generate", allow_abbrev=False)
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--revision")
    parser.add_argument("--download-dir")
    if others := hide_secrets(parser.parse_known_args(rest)[1]):
        raise UsageError(f"--url starts no server, so nothing takes {shlex.join(others)}")


def _generate_target(arguments: argparse.Namespace, rest: Sequence[str]) -> Options:
    key = [f"--api-key={arguments.api_key}"] if arguments.api_key else []
    if arguments.url is None:
        if not (options := server_options(arguments.target, [*rest, *key])).model:
            raise UsageError("give the model as --target, or a running server as --url")
        if arguments.model:
            say(f"{'note:':<12} --model chooses among the models at --url, so it is not used")
        return options
    if not arguments.url:
        raise UsageError("--url is empty")
    _refuse_server_flags(rest)
    return dataclasses.replace(parse_options([*rest, *key]), model=arguments.target)


def _after_generate(corpus: Path, target: Options) -> str:
    from sgl_eagle.datagen.corpus import read_header
    from sgl_eagle.datagen.provenance import server_flags

    name = read_header(corpus)["model"]
    states = hints.unused_path(corpus, f"{corpus.stem}-states")
    line = hints.command("drafter", "extract", corpus, "--out", states, *server_flags(target))
    if target.model or Model(name).is_folder or (Model(name).is_on_hub and "/" in name):
        return f"Next: {line}"
    return f"The server calls its model {name}. Add its folder or id as --target to this: {line}"


def run_generate(arguments: argparse.Namespace, rest: Sequence[str]) -> None:
    settings = GenerateSettings(**given_flags(arguments, GenerateSettings))
    target, out = _generate_target(arguments, rest), arguments.out
    check_prompt_flags(arguments)
    from sgl_eagle.datagen.generate import TargetServer, generate

    source = TargetServer(
        arguments.url,
        arguments.model if arguments.url else None,
        arguments.chat_template_kwargs,
        arguments.allow_missing_reasoning,
    )
    totals = generate(target, out, settings, arguments.prompts, source, arguments.prompt_column)
    if arguments.json:
        print(json.dumps({"corpus": str(out), **dataclasses.asdict(totals)}))
        return
    print(
        f"{totals.samples:,} samples of {totals.tokens:,} tokens, {totals.truncated:,} truncated. "
        f"This run added {totals.written:,} ({totals.with_reasoning:,} with reasoning, "
        f"{totals.rebuilt:,} rebuilt from text) and skipped {totals.skipped:,}."
    )
    print(f"Wrote {out}. {_after_generate(out, target)}")


def _require_trainable(target: Options) -> None:
    from sgl_eagle.train.preflight import require_trainable

    try:
        require_trainable(target, TrainSettings())
    except SglEagleError as error:
        raise SglEagleError(f"{error}\nTo extract all the same: --allow-untrainable") from None


def _after_extract(states: Path, target: Options) -> str:
    flags = {"--init": target.drafter, CONVENTION_FLAG: target.convention}
    flags["--download-dir"] = target.download_dir
    words = [word for pair in flags.items() if pair[1] for word in pair]
    drafter = hints.unused_path(states, "drafter")
    return hints.command("drafter", "train", states, "--out", drafter, *words)


def run_extract(arguments: argparse.Namespace, rest: Sequence[str]) -> None:
    options, out = server_options(arguments.target, rest), arguments.out
    target = dataclasses.replace(options, drafter=arguments.drafter or options.drafter)
    if options.speculation not in (None, "off") or options.algorithm or options.threshold:
        say(f"{'note:':<12} extract only prefills, so the flags of speculation are not used")
    from sgl_eagle.datagen.extract import describe_disk_space, extract

    # A dry run fetches the target's head only to check a parent against it.
    unchecked = arguments.allow_untrainable or (arguments.dry_run and not target.drafter)
    totals = extract(
        arguments.corpus,
        target,
        out,
        layers=arguments.layers,
        samples=arguments.samples,
        concurrency=arguments.concurrency,
        store=arguments.store,
        dry_run=arguments.dry_run,
        preflight=None if unchecked else _require_trainable,
    )
    if arguments.json:
        print(json.dumps({"states": str(out), **dataclasses.asdict(totals)}))
    elif arguments.dry_run:
        print(f"Layers {totals.layers}: {describe_disk_space(totals)}.")
    else:
        if totals.shortened or totals.skipped:
            print(
                f"{totals.shortened:,} samples were cut to the server's context, and "
                f"{totals.skipped:,} were skipped because their prompts fill it."
            )
        print(f"Wrote {out}. Next: {_after_extract(out, target)}")
