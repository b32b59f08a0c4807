"""`sgl-eagle serve`: start patched SGLang, say when it is ready, and stop it whole."""

import dataclasses
import json
import os
import shlex
import signal
import sys
from collections.abc import Sequence

from sgl_eagle.cli.dry_run import dry_run
from sgl_eagle.common.console import say, write_line
from sgl_eagle.common.errors import UsageError
from sgl_eagle.common.keys import API_KEY
from sgl_eagle.launch.options import Options, parse_options
from sgl_eagle.launch.plan import Plan
from sgl_eagle.launch.prepare import prepare
from sgl_eagle.launch.server import try_flags
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree

# How long requests in flight get after SIGTERM. Kubernetes kills after 30 s by default.
DRAIN_SECONDS = 25
_METRICS_VARIABLE, _METRICS_FLAG = "SGL_EAGLE_METRICS", "--enable-metrics"


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


def _curl_example(plan: Plan, url: str) -> str:
    message = {"role": "user", "content": "Hello!"}
    body = {"model": plan.served_name, "messages": [message], "max_tokens": 64}
    key = f' -H "Authorization: Bearer ${API_KEY}"' if plan.options.api_key else ""
    return (
        f"curl {shlex.quote(url + '/v1/chat/completions')} "
        f"-H 'Content-Type: application/json'{key} -d {shlex.quote(json.dumps(body))}"
    )


def _welcome(plan: Plan, url: str) -> str:
    if (node := plan.options.sglang_flags.get("--node-rank")) not in (None, "0"):
        return f"sgl-eagle is ready as node {node}. Send requests to node 0."
    return f"sgl-eagle is ready at {url}. Try:\n  {_curl_example(plan, url)}"


def _with_metrics(options: Options) -> Options:
    """An image turns metrics on with a variable, as a user's command replaces its flags."""
    value = os.environ.get(_METRICS_VARIABLE, "")
    if value not in ("", "0", "1"):
        raise UsageError(f"{_METRICS_VARIABLE} must be 1, 0 or empty, not {value!r}")
    if value != "1" or _METRICS_FLAG in options.sglang_flags:
        return options
    return dataclasses.replace(options, rest=(_METRICS_FLAG, *options.rest))


def run(argv: Sequence[str]) -> int:
    options = _with_metrics(parse_options(argv))
    if "--help-sglang" in options.rest:
        try_flags(patched_tree(find_source(options.sglang)), ["--help"], {})
        return 0
    if options.dry_run:
        return dry_run(options)
    signal.signal(signal.SIGTERM, _terminate)
    try:
        plan, server = prepare(options)
        with server:
            server.wait_until_ready()
            try:
                write_line(_welcome(plan, server.url), sys.stdout)
                server.wait()
            except _Terminated:
                say("stopping once the requests in flight are done")
                server.drain(DRAIN_SECONDS)
    except _Terminated:
        pass
    return 0
