"""One line of the doctor's report."""

import textwrap
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Diagnosis:
    topic: str
    found: str
    status: Literal["ok", "warn", "fail"] = "ok"
    fix: str | None = None

    def __str__(self) -> str:
        lines = [*self.found.splitlines(), *([f"Fix: {self.fix}"] if self.fix else [])]
        wrapped = [
            part
            for line in lines
            for part in textwrap.wrap(line, 80, break_long_words=False, break_on_hyphens=False)
        ]
        return f"{self.status:<6}{self.topic:<15}" + f"\n{'':21}".join(wrapped)
