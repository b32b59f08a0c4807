"""The verdict on a server, and its two printed forms."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Status = Literal["ok", "skip", "warn", "fail"]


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

    @property
    def failed(self) -> list[str]:
        return [name for name, finding in self.checks.items() if finding.status == "fail"]

    def as_json(self) -> dict[str, Any]:
        return {"ok": not self.failed, **asdict(self)}

    def as_text(self) -> str:
        lines = []
        for name, finding in self.checks.items():
            status = "FAIL" if finding.status == "fail" else finding.status
            lines.append(f"{status:<5} {name:<11} {finding.detail}")
            if finding.fix:
                lines.append(f"{'':<17} Fix: {finding.fix}")
        verdict = f"failed: {', '.join(self.failed)}" if self.failed else "passed"
        return "\n".join([*lines, f"{self.url} {verdict}"])
