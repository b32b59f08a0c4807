"""`sgl-eagle check URL`: is this live server fit for a long job?"""

import argparse
import asyncio
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from sgl_eagle.check import ProbeSettings, check_server
from sgl_eagle.common.errors import UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sgl-eagle check",
        description="Check that an OpenAI-compatible server is fit for a long job.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("url", metavar="URL", help="the server, such as http://127.0.0.1:30000")
    add("--model", metavar="NAME", help="the model to check, if the server has several")
    add("--api-key", metavar="KEY", help="the server's key (default: $SGL_EAGLE_API_KEY)")
    add("--prompt", metavar="TEXT", action="append", help="ask this instead; can be repeated")
    add("--chat-template-kwargs", metavar="JSON", default="{}", help="such as a thinking switch")
    add(
        "--max-tokens",
        metavar="N",
        type=int,
        default=ProbeSettings.max_tokens,
        help="for each reply, up to half the context (default: %(default)s)",
    )
    add(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=ProbeSettings.timeout,
        help="for the whole check (default: %(default)s)",
    )
    add("--json", action="store_true", help="report as JSON")
    return parser


def _template_kwargs(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        example = '{"enable_thinking": true}'
        raise UsageError(f"--chat-template-kwargs must be a JSON object, like {example}: {text}")
    return value


def _settings(arguments: argparse.Namespace) -> ProbeSettings:
    for flag, value in (("--max-tokens", arguments.max_tokens), ("--timeout", arguments.timeout)):
        if not 0 < value < math.inf:
            raise UsageError(f"{flag} must be a number above 0: {value}")
    prompts = tuple(arguments.prompt or ProbeSettings.prompts)
    if not all(prompt.strip() for prompt in prompts):
        raise UsageError("--prompt must not be empty")
    kwargs = _template_kwargs(arguments.chat_template_kwargs)
    limits = arguments.max_tokens, arguments.timeout
    return ProbeSettings(arguments.model, prompts, kwargs, *limits, features=True)


def run(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    api_key = arguments.api_key or os.environ.get("SGL_EAGLE_API_KEY")
    report = asyncio.run(check_server(arguments.url, _settings(arguments), api_key))
    print(json.dumps(report.as_json(), indent=2) if arguments.json else report.as_text())
    return 1 if report.failed else 0
