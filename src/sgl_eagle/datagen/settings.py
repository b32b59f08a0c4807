"""The settings of `drafter generate`. Each field is a flag, with its help and least value."""

from dataclasses import dataclass, field
from typing import Any


def _flag(default: Any, help: str, least: float = 1) -> Any:
    return field(default=default, metadata={"help": help, "least": least})


@dataclass(frozen=True)
class GenerateSettings:
    samples: int = _flag(1000, "how many samples the corpus should hold")
    max_tokens: int = _flag(512, "the longest response")
    temperature: float = _flag(0.6, "the responses' temperature", least=0)
    seed: int = _flag(0, "another seed gives other text", least=0)
    concurrency: int = _flag(64, "requests in flight")
    retries: int = _flag(8, "further attempts at a failed request, with back-off", least=0)
    timeout: float = _flag(3600.0, "seconds for one request", least=0.001)
