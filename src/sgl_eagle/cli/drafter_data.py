"""`sgl-eagle drafter generate` and `extract`, the steps that make training data."""

import argparse
import dataclasses
import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sgl_eagle.cli.values import MODEL_HELP
from sgl_eagle.common.errors import UsageError
from sgl_eagle.datagen.settings import GenerateSettings
from sgl_eagle.launch.options import Options, parse_options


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


def add_generate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="MODEL", help=f"{MODEL_HELP} (default: the model at --url)")
    add("--url", help="ask this OpenAI-compatible server, and start none")
    add("--model", metavar="NAME", help="the model to ask at --url, if there are several")
    add("--api-key", metavar="KEY", help="the key for --url (default: $SGL_EAGLE_API_KEY)")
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
    add("--json", action="store_true", help="report as JSON")


def add_extract_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", type=Path, help="the output of generate")
    add("--target", metavar="MODEL", help=f"{MODEL_HELP} (default: the corpus's)")
    add("--layers", metavar="A,B,C", type=_numbers, help="capture these layers' outputs, from 0")
    add("--drafter", metavar="PATH", help="capture the layers that this drafter reads")
    add("--samples", metavar="N", type=_count, help="take only the corpus's first N")
    add("--concurrency", type=_count, default=16, help="requests in flight (default: %(default)s)")
    add("--dry-run", action="store_true", help="estimate the disk space, and stop")
    add("--json", action="store_true", help="report as JSON")


def _refuse_server_flags(rest: Sequence[str]) -> None:
    """With --url, only the flags that find the target's tokenizer mean anything."""
    parser = argparse.ArgumentParser(prog="sgl-eagle drafter generate", allow_abbrev=False)
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--revision")
    parser.add_argument("--download-dir")
    if others := parser.parse_known_args(rest)[1]:
        raise UsageError(f"--url starts no server, so nothing takes {shlex.join(others)}")


def _generate_target(arguments: argparse.Namespace, rest: Sequence[str]) -> Options:
    if arguments.url is None:
        if not arguments.target:
            raise UsageError("give the model as --target, or a running server as --url")
        key = [f"--api-key={arguments.api_key}"] if arguments.api_key else []
        return dataclasses.replace(parse_options([*rest, *key]), model=arguments.target)
    if not arguments.url:
        raise UsageError("--url is empty")
    _refuse_server_flags(rest)
    api_key = arguments.api_key or os.environ.get("SGL_EAGLE_API_KEY")
    return dataclasses.replace(parse_options(rest), model=arguments.target, api_key=api_key)


def run_generate(
    arguments: argparse.Namespace, rest: Sequence[str], settings: GenerateSettings
) -> None:
    target, out = _generate_target(arguments, rest), arguments.out
    if arguments.prompt_column and not arguments.prompts:
        raise UsageError("--prompt-column names a column of --prompts FILE, so give that too")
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
    print(f"Wrote {out}. Next: sgl-eagle drafter extract {shlex.quote(str(out))} --out FOLDER")


def run_extract(arguments: argparse.Namespace, rest: Sequence[str]) -> None:
    options, out = parse_options(rest), arguments.out
    drafter = arguments.drafter or options.drafter
    target = dataclasses.replace(options, model=arguments.target, drafter=drafter)
    from sgl_eagle.datagen.extract import describe_disk_space, extract

    totals = extract(
        arguments.corpus,
        target,
        out,
        layers=arguments.layers,
        samples=arguments.samples,
        concurrency=arguments.concurrency,
        dry_run=arguments.dry_run,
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
        print(f"Wrote {out}. Next: sgl-eagle drafter train {shlex.quote(str(out))} --out FOLDER")
