"""The settings of `drafter generate`. Each field is a flag, with its help and least value."""

from dataclasses import dataclass

from sgl_eagle.common.settings import flag


@dataclass(frozen=True)
class GenerateSettings:
    samples: int = flag(1000, "how many samples the corpus should hold")
    max_tokens: int = flag(512, "the longest response")
    temperature: float = flag(0.6, "the responses' temperature", least=0)
    seed: int = flag(0, "another seed gives other text", least=0)
    concurrency: int = flag(64, "requests in flight")
    retries: int = flag(8, "further attempts at a failed request, with back-off", least=0)
    timeout: float = flag(3600.0, "seconds for one request", least=0.001)
