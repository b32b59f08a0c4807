"""Arms by name: the `serve` flags that each stands for, or the address that it is at."""

import re
from collections.abc import Sequence

from sgl_eagle.bench.sweep.results import Arm
from sgl_eagle.client.http import server_root
from sgl_eagle.common.errors import UsageError

BASELINE = "off"
THRESHOLD = "--speculative-disable-batch-threshold"
STOCK = "--worker=stock"

_KINDS = {
    "off": ["--speculation=off"],
    "on": ["--speculation=on"],
    "auto": ["--speculation=auto"],
    # An arm's flags come last, so this --drafter wins over one that the sweep passes on.
    "copy": ["--speculation=auto", "--drafter=copy"],
    "stock": ["--speculation=on", STOCK],
    "stock-adaptive": ["--speculation=on", STOCK, "--speculative-adaptive"],
}
# A setting's flag, the pattern of its value, and the kinds of arm that take it.
_SETTINGS = {
    "depth": ("--speculative-num-steps", "[0-9]{1,9}", ("on", "auto", "stock")),
    "threshold": (THRESHOLD, "[0-9]{1,9}", ("on", "auto", "copy")),
    "copy": ("--copy-drafts", "on|off", ("on", "auto")),
}


def kind_of(name: str) -> str:
    return name.partition(":")[0]


def is_auto(name: str) -> bool:
    """Whether the arm is `auto` with every source of drafts. Others are its rivals in a report."""
    return kind_of(name) == "auto" and "copy=off" not in name.split(":")


def _arm(name: str) -> Arm:
    kind, *settings = name.split(":")
    if kind not in _KINDS:
        raise UsageError(
            f"unknown arm {name!r}. The arms are {', '.join(_KINDS)}, with settings as in "
            "on:depth=2, on:threshold=8 or auto:copy=off."
        )
    flags: dict[str, int | str] = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        if key not in _SETTINGS or not re.fullmatch(_SETTINGS[key][1], value):
            raise UsageError(
                f"arm {name}: expected depth=N, threshold=N or copy=on|off, not {setting!r}"
            )
        flag, _, kinds = _SETTINGS[key]
        if kind not in kinds:
            raise UsageError(f"arm {name}: only {', '.join(kinds)} take a {key} setting")
        if flag in flags:
            raise UsageError(f"arm {name}: {key} is set twice. Give one value.")
        if key == "depth" and not int(value):
            raise UsageError(f"arm {name}: give a depth of at least 1, or use threshold=0")
        flags[flag] = int(value) if value.isdigit() else value
    return Arm(name=name, flags=[*_KINDS[kind], *(f"{flag}={n}" for flag, n in flags.items())])


def started_arms(names: Sequence[str], depths: Sequence[int] = ()) -> list[Arm]:
    """The baseline comes first, named or not. `depths` multiplies the fixed-depth arms."""
    open_depth = [n for n in names if kind_of(n) in ("on", "stock") and ":depth=" not in n]
    if depths and not open_depth:
        raise UsageError("--depth applies to the arms on and stock, and --arms has neither")
    expanded = [BASELINE]
    for name in names:
        vary = depths and name in open_depth
        expanded += [f"{name}:depth={depth}" for depth in depths] if vary else [name]
    return [_arm(name) for name in dict.fromkeys(expanded)]


def running_arms(addresses: Sequence[str]) -> list[Arm]:
    """Each address is URL or NAME=URL. The baseline is the one named off, or else the first."""
    arms = []
    for address in addresses:
        name, url = address.split("=", 1) if re.match(r"[^/=]+=", address) else ("", address)
        url = server_root(url)
        arms.append(Arm(name=name or url.partition("://")[2], url=url))
    if len({arm.name for arm in arms}) < len(arms):
        raise UsageError("two servers have one name. Name each: --url off=URL --url on=URL")
    return sorted(arms, key=lambda arm: arm.name != BASELINE)
