"""Dataclasses of settings, each of whose fields is a command-line flag with a help and a range."""

import argparse
import math
from dataclasses import field, fields
from typing import Any, TypeVar

from sgl_eagle.common.errors import UsageError

SettingsT = TypeVar("SettingsT")


def flag(default: Any, help: str, least: float = 1, **more: Any) -> Any:
    """A field. `more` may hold `most`, `choices`, and the `type` of a flag that has no default."""
    return field(default=default, metadata={"help": help, "least": least, **more})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, settings: type, metavar: str | None = None) -> None:
    for setting in fields(settings):
        about, default = setting.metadata, setting.default
        parser.add_argument(
            flag_name(setting.name),
            type=about.get("type", type(default)),
            choices=about.get("choices"),
            metavar=None if "choices" in about else metavar,
            default=default,
            help=about["help"] + ("" if default is None else f" (default: {default})"),
        )


def read_flags(arguments: argparse.Namespace, settings: type[SettingsT]) -> SettingsT:
    """The parsed flags as `settings`. A number outside its range is a usage error."""
    values = {}
    for setting in fields(settings):  # type: ignore[arg-type]
        values[setting.name] = value = getattr(arguments, setting.name)
        name, about = flag_name(setting.name), setting.metadata
        if value is None or "choices" in about:
            continue
        if not about["least"] <= value < math.inf:
            raise UsageError(f"{name} must be at least {about['least']}: {value}")
        if value > about.get("most", math.inf):
            raise UsageError(f"{name} must be at most {about['most']}: {value}")
    return settings(**values)
