"""Types for command-line values."""

import argparse
from collections.abc import Callable
from typing import Any

MODEL_HELP = "a folder or a Hugging Face id"


def number(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {what} from {least} to {most}, not {text!r}")

    return parse


def comma_list(item: Callable[[str], Any], *, unique: bool = True) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        values = [item(part.strip()) for part in text.split(",")]
        if unique and len(set(values)) < len(values):
            raise argparse.ArgumentTypeError(f"{text} names a value twice")
        return values

    return parse
