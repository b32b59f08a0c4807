"""`serve`'s command line: our own flags, and the few of SGLang's that a plan depends on."""

import argparse
import contextlib
import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import yaml

from sgl_eagle.checkpoint.target_layers import add_convention_flag
from sgl_eagle.common.errors import UsageError
from sgl_eagle.common.keys import ADMIN_API_KEY, API_KEY, KEY_FLAGS, checked_key, environment_key
from sgl_eagle.launch.nodes import NODE_NAMES
from sgl_eagle.memory.speculation import DEFAULT_BUDGET_GIB

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILTIN_DRAFTER = "builtin"
COPY_DRAFTER = "copy"
_PLAIN = (str, int, float)
_ALIASES = {
    "--tp-size": ("--tensor-parallel-size",),
    "--pp-size": ("--pipeline-parallel-size",),
    "--dp-size": ("--data-parallel-size",),
    "--attn-dp-size": ("--attention-data-parallel-size",),
}


@dataclass(frozen=True)
class SglangFlags:
    """Flags for SGLang as (name, value), in the order given. A switch has the value ""."""

    pairs: tuple[tuple[str, str], ...] = ()

    def followed_by(self, words: Sequence[str]) -> "SglangFlags":
        pairs = list(self.pairs)
        for word, following in itertools.zip_longest(words, words[1:], fillvalue=""):
            name, equals, value = word.partition("=")
            if not equals and not following.startswith("--"):
                value = following
            pairs.append((name, value))
        return SglangFlags(tuple(pairs))

    def get(self, flag: str) -> str | None:
        """As in SGLang, an alias or the start of a name counts, and the last use wins."""
        spellings = (flag, *_ALIASES.get(flag, ()))
        for name, value in reversed(self.pairs):
            if len(name) > 2 and any(spelling.startswith(name) for spelling in spellings):
                return value
        return None

    def __contains__(self, flag: str) -> bool:
        return self.get(flag) is not None


@dataclass(frozen=True)
class Options:
    """What the user asked for. None means not given."""

    model: str | None = None
    drafter: str | None = None
    convention: str | None = None
    speculation: str | None = None
    copy_drafts: str | None = None
    algorithm: str | None = None
    threshold: int | None = None
    worker: str | None = None
    kernels: str | None = None
    speculation_memory: float | None = None
    sglang: str | None = None
    hardware: str | None = None
    dry_run: bool = False
    json: bool = False
    host: str = "127.0.0.1"
    port: int = 30000
    api_key: str | None = field(default=None, repr=False)
    admin_api_key: str | None = field(default=None, repr=False)
    # Every other flag, in order. It goes to SGLang untouched.
    rest: tuple[str, ...] = ()
    # The SGLang flags in the --config file, which SGLang reads too.
    config_flags: SglangFlags = SglangFlags()
    # The fields below are parsed from `rest` and the --config file.
    device: str | None = None
    dtype: str | None = None
    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    nnodes: int = 1
    depth: int | None = None
    topk: int | None = None
    width: int | None = None
    served_model_name: str | None = None
    revision: str | None = None
    drafter_revision: str | None = None
    download_dir: str | None = None
    load_format: str | None = None
    ssl_certfile: str | None = None
    config: str | None = None

    @cached_property
    def sglang_flags(self) -> SglangFlags:
        """All that the user passes on to SGLang, for looking up a flag that has no field here."""
        return self.config_flags.followed_by(self.rest)

    @property
    def key_variables(self) -> dict[str, str]:
        """The keys, as the server's environment carries them."""
        keys = {API_KEY: self.api_key, ADMIN_API_KEY: self.admin_api_key}
        return {variable: key for variable, key in keys.items() if key}

    @property
    def debug(self) -> bool:
        return (self.sglang_flags.get("--log-level") or "").lower() == "debug"

    @property
    def half_precision(self) -> bool:
        return self.dtype in ("bfloat16", "float16", "half")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _gibibytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (size := float(text)) < math.inf:
            return size
    raise argparse.ArgumentTypeError(f"expected a positive number of GiB, such as 2.5, not {text}")


def _consumed() -> argparse.ArgumentParser:
    """The flags that the plan rewrites. Each also goes by SGLang's name for it."""
    parser = _Parser(
        prog="sgl-eagle serve",
        usage="%(prog)s [MODEL] [options] [any SGLang flag]",
        description=f"Serve MODEL, a folder or a Hugging Face id (default: {DEFAULT_MODEL}).",
        epilog="Any other flag goes to SGLang. `--help-sglang` lists them.",
    )
    add = parser.add_argument
    add("--model-path", "--model", dest="model", help="SGLang's spelling of MODEL")
    add(
        "--drafter",
        "--speculative-draft-model-path",
        "--speculative-draft-model",
        metavar="PATH",
        help=f"an EAGLE-3 drafter: a folder, a Hugging Face id or '{BUILTIN_DRAFTER}'; "
        f"or '{COPY_DRAFTER}', which drafts for any model by copying alone",
    )
    add_convention_flag(parser)
    add(
        "--speculation",
        "--eagle-speculation",
        choices=["auto", "on", "off"],
        help="auto tunes the depth as it serves; on keeps it fixed (default: auto, with a drafter)",
    )
    add(
        "--copy-drafts",
        "--eagle-copy-drafts",
        choices=["on", "off"],
        help="also draft by copying from earlier in the request (default: on, where it can run)",
    )
    add("--speculative-algorithm", dest="algorithm", metavar="NAME", help="default: EAGLE3")
    add(
        "--speculative-disable-batch-threshold",
        dest="threshold",
        type=int,
        metavar="N",
        help="do not draft for a decode batch of more than N requests",
    )
    add(
        "--speculation-memory",
        "--eagle-memory-budget",
        type=_gibibytes,
        metavar="GIB",
        help="what speculation's graphs and workspaces may take of each GPU "
        f"(default: {DEFAULT_BUDGET_GIB:g})",
    )
    add(
        "--worker",
        "--eagle-worker",
        choices=["sgl-eagle", "stock"],
        help="stock runs SGLang's own EAGLE worker and sampler",
    )
    add(
        "--kernels",
        "--eagle-kernels",
        choices=["triton", "torch"],
        help="default: triton on a GPU, torch on a CPU",
    )
    add("--sglang", metavar="VERSION|WHEEL|DIR", help="the SGLang to patch")
    add(
        "--hardware",
        metavar="NAME",
        help=f"choose the settings for this machine, not the detected one: {NODE_NAMES}",
    )
    add(
        "--dry-run",
        action="store_true",
        help="print the command, its environment and the reasons, and stop; takes --json",
    )
    add("--host", default=Options.host, help="default: %(default)s")
    add("--port", type=int, default=Options.port, help="default: %(default)s")
    add(
        "--api-key",
        metavar="KEY",
        help=f"what clients must send (default: ${API_KEY}, which no process list shows)",
    )
    add(
        "--admin-api-key",
        metavar="KEY",
        help=f"for the routes that change the server (default: ${ADMIN_API_KEY})",
    )
    return parser


def _observed() -> argparse.ArgumentParser:
    """SGLang's flags that the plan reads and leaves in place."""
    parser = _Parser(add_help=False)
    add = parser.add_argument
    add("--tp-size", "--tensor-parallel-size", "--tp", type=int, default=1)
    add("--pp-size", "--pipeline-parallel-size", "--pp", type=int, default=1)
    add("--dp-size", "--data-parallel-size", "--dp", type=int, default=1)
    add("--nnodes", type=int, default=1)
    add("--speculative-num-steps", dest="depth", type=int)
    add("--speculative-eagle-topk", dest="topk", type=int)
    add("--speculative-num-draft-tokens", dest="width", type=int)
    add("--speculative-draft-model-revision", dest="drafter_revision")
    for name in (
        "--device",
        "--dtype",
        "--served-model-name",
        "--revision",
        "--download-dir",
        "--load-format",
        "--ssl-certfile",
        "--config",
    ):
        add(name)
    return parser


def _read_config_file(path: str) -> dict[str, object]:
    """SGLang's --config file, by flag."""
    try:
        # Given a stream, YAML's errors do not quote the line, which may hold a key.
        with Path(path).open("rb") as file:
            settings = yaml.safe_load(file) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read --config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise UsageError(f"--config {path} must map flag names to values")
    flags = {f"--{str(name).replace('_', '-')}": value for name, value in settings.items()}
    for flag in KEY_FLAGS.values():
        if type(flags.get(flag, "")) not in _PLAIN:  # SGLang would make the key "None" of a blank.
            raise UsageError(f"{flag[2:]} in --config {path} must be text. Quote it, or drop it.")
    return flags


def _key(variable: str, given: str | None, stored: str | None) -> str | None:
    """The flag wins over the variable, and that over the --config file."""
    flag = KEY_FLAGS[variable]
    stored = checked_key(stored, f"{flag[2:]} in the --config file")
    keys = (checked_key(given, flag), environment_key(variable), stored)
    return next(filter(None, keys), None)


def parse_options(argv: Sequence[str]) -> Options:
    consumed, observed = _consumed(), _observed()
    ours, rest = consumed.parse_known_args(argv)
    if rest and not rest[0].startswith("-"):
        model = rest.pop(0)
        if ours.model not in (None, model):
            raise UsageError(f"two models given: {model} and --model-path {ours.model}")
        ours.model = model
    # Outside a dry run, --json is left to SGLang, for which it abbreviates a longer flag.
    as_json = ours.dry_run and "--json" in rest
    if as_json:
        rest = [word for word in rest if word != "--json"]
    theirs, _ = observed.parse_known_args(rest)

    settings: dict[str, object] = {}
    given, from_file = ours, consumed.parse_args([])
    if theirs.config is not None:
        settings = _read_config_file(theirs.config)
        words = [f"{flag}={value}" for flag, value in settings.items() if type(value) in _PLAIN]
        from_file, others = consumed.parse_known_args(words)
        if ours.speculation == "off" and from_file.algorithm is not None:
            raise UsageError(f"--speculation off, but {theirs.config} sets speculative-algorithm")
        # The command line wins over the file, as it does in SGLang.
        from_file.model = ours.model or from_file.model
        ours, _ = consumed.parse_known_args(argv, copy.copy(from_file))
        theirs, _ = observed.parse_known_args([*others, *rest])
    ours.api_key = _key(API_KEY, given.api_key, from_file.api_key)
    ours.admin_api_key = _key(ADMIN_API_KEY, given.admin_api_key, from_file.admin_api_key)
    passed_on = tuple(
        (flag, str(value))
        for flag, value in settings.items()
        if value is not False and flag not in consumed._option_string_actions
    )
    return Options(
        **vars(ours),
        **vars(theirs),
        json=as_json,
        rest=tuple(rest),
        config_flags=SglangFlags(passed_on),
    )
