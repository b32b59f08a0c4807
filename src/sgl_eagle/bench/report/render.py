"""The report on a sweep: as text, as JSON, and as the files beside results.json."""

import base64
import dataclasses
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from sgl_eagle.bench.report import notes, tables
from sgl_eagle.bench.report.advice import Advice, advise
from sgl_eagle.bench.report.plots import draw_plots
from sgl_eagle.bench.report.summary import Row, by_traffic, summarise
from sgl_eagle.bench.sweep.results import Results
from sgl_eagle.common.errors import SglEagleError

PAGE = "report.html"
CSV = "summary.csv"


@dataclass(frozen=True)
class Section:
    traffic: str
    speed: tables.Table
    latency: tables.Table
    # The replay's table and the one by source, where there is something in them.
    breakdowns: list[tables.Table]
    advice: Advice


def _breakdowns(results: Results, rows: list[Row]) -> list[tables.Table]:
    replay = [tables.replay_table(rows)] if results.settings.replay else []
    return [table for table in (*replay, tables.source_table(rows)) if table.lines]


class SweepReport:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.rows = summarise(results)
        self.title = notes.title(results)
        self.method = notes.method(results)
        self.warnings = notes.warnings(results, self.rows)
        self.servers = tables.server_table(results)
        self.sections = [
            Section(
                traffic,
                tables.speed_table(rows, results.baseline),
                tables.latency_table(rows, results.baseline),
                _breakdowns(results, rows),
                advise(results, rows),
            )
            for traffic, rows in by_traffic(self.rows).items()
        ]

    def text(self) -> str:
        parts = [f"{self.title}\n{self.method}"]
        if self.servers.lines:
            parts.append(self.servers.text())
        for section in self.sections:
            advice = section.advice
            parts.append(f"== {section.traffic} ==")
            parts += [each.text() for each in (*section.breakdowns, section.latency, section.speed)]
            parts.append("\n".join(advice.findings))
            if advice.reason:
                parts.append(advice.reason + (f":\n  {advice.serve}" if advice.serve else "."))
        parts.append("\n".join(f"Note: {warning}" for warning in self.warnings))
        text = "\n\n".join(filter(None, parts))
        # A server's error message could hold a terminal's control codes.
        return "".join(each if each.isprintable() or each == "\n" else "?" for each in text)

    def data(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "method": self.method,
            "warnings": self.warnings,
            "advice": {each.traffic: dataclasses.asdict(each.advice) for each in self.sections},
            "starts": [start.model_dump() for start in self.results.starts],
            "rows": [dataclasses.asdict(row) for row in self.rows],
        }

    def write(self, folder: Path) -> None:
        plots = draw_plots(self.results, self.rows)
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        template = environment.from_string(Path(__file__).with_name(PAGE).read_text("utf-8"))
        images = {name: base64.b64encode(image).decode() for name, image in plots.items()}
        page = template.render(report=self, images=images, command=shlex.join)
        files = {f"{name}.png": image for name, image in plots.items()}
        files[CSV] = tables.to_csv(self.rows).encode(errors="replace")
        files[PAGE] = page.encode(errors="replace")
        try:
            for name, content in files.items():
                (folder / name).write_bytes(content)
        except OSError as error:
            raise SglEagleError(f"cannot write the report in {folder}: {error}") from None
