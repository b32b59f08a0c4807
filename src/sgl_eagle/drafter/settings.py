"""The settings of the drafter commands. Each field is a flag, with its help and least value."""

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


@dataclass(frozen=True)
class TrainSettings:
    epochs: int = _flag(4, "passes over the data")
    vocabulary: int = _flag(32000, "how many of the most frequent tokens the drafter can propose")
    unroll: int = _flag(3, "draft steps trained on")
    batch_tokens: int = _flag(2048, "tokens per optimiser step")
    learning_rate: float = _flag(2e-3, "the peak learning rate", least=1e-9)
    seed: int = _flag(0, "seeds the weights and the order of the data", least=0)
