"""The summary on a server, and its two printed forms."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Status = Literal["ok", "skip", "warn", "fail"]

SEE_LOG = "Read the server's log, and check again once it is ready."


def quote(text: str, around: int = 0) -> str:
    start = max(around - 30, 0)
    return f"{'...' * (start > 0)}{text[start : start + 70]!r}{'...' * (len(text) > start + 70)}"


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class CheckReport:
    url: str
    checks: dict[str, Verdict]
    model: str | None = None
    reasoning_fields: list[str] = field(default_factory=list)
    accept_length: float | None = None
    estimated_speedup: float | None = None
    depth_reason: str | None = None

    @property
    def failed(self) -> list[str]:
        return [name for name, verdict in self.checks.items() if verdict.status == "fail"]

    def as_json(self) -> dict[str, Any]:
        return {"ok": not self.failed, **asdict(self)}

    def as_text(self) -> str:
        lines = []
        for name, verdict in self.checks.items():
            status = "FAIL" if verdict.status == "fail" else verdict.status
            lines.append(f"{status:<5} {name:<11} {verdict.detail}")
            if verdict.fix:
                lines.append(f"{'':<17} Fix: {verdict.fix}")
        summary = f"failed: {', '.join(self.failed)}" if self.failed else "passed"
        return "\n".join([*lines, f"{self.url} {summary}"])
