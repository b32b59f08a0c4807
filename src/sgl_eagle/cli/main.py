"""The `sgl-eagle` command: pick a subcommand, run it, and turn expected failures into messages."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from sgl_eagle.common.console import say
from sgl_eagle.common.errors import ReportedError, SglEagleError

# Each names a module of this package with `run(argv) -> int`. Only the chosen one is imported.
COMMANDS = {
    "serve": "serve a model with patched SGLang",
    "patch": "inspect or apply the patch series",
    "check": "check that a live server is fit for a long job",
    "doctor": "check that this machine is fit to serve",
    "bench": "measure speculation across concurrency",
    "drafter": "make an EAGLE-3 drafter for a model",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="sgl-eagle", description="SGLang with EAGLE-3.")
    parser.add_argument("--version", action="version", version=version("sgl-eagle"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    try:
        return importlib.import_module(f"sgl_eagle.cli.{command}").run(argv[1:])
    except SglEagleError as error:
        if not isinstance(error, ReportedError):
            say(f"error: {error}")
        return error.exit_code
    except UnicodeEncodeError as error:
        if error.encoding != "ascii":
            raise
        say(f"error: this locale cannot encode {error.object[:80]!a}. Set PYTHONUTF8=1.")
        return 1
    except KeyboardInterrupt:
        return 130
