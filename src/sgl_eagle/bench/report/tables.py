"""Rows as tables: for the terminal and the page, and as CSV."""

import csv
import dataclasses
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sgl_eagle.bench.report.intervals import Estimate
from sgl_eagle.bench.report.summary import Row
from sgl_eagle.bench.sweep.results import Memory, Results
from sgl_eagle.common.columns import in_columns

Column = Callable[[Row], Any]


@dataclass(frozen=True)
class Table:
    header: list[str]
    lines: list[list[str]]

    def text(self) -> str:
        return in_columns(self.header, self.lines)


def _show(value: Any) -> str:
    match value:
        case None:
            return ""
        case Estimate(low=None):
            return f"{value.value:.2f}"
        case Estimate():
            return f"{value.value:.2f} [{value.low:.2f}, {value.high:.2f}]"
        case float():
            return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"
        case tuple():
            return " / ".join(_show(part) for part in value if part is not None)
    return str(value)


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def _is_open_loop(rows: Sequence[Row]) -> bool:
    return any(row.request_rate for row in rows)


def _level_name(rows: Sequence[Row]) -> str:
    return "requests/s" if _is_open_loop(rows) else "users"


def _table(rows: Sequence[Row], columns: dict[str, Column]) -> Table:
    """Columns with nothing in them are left out."""
    level: dict[str, Column] = {_level_name(rows): lambda row: f"{row.level:g}"}
    columns = {**level, "arm": lambda row: row.arm, **columns}
    shown = {name: [_show(get(row)) for row in rows] for name, get in columns.items()}
    shown = {name: values for name, values in shown.items() if any(values)}
    return Table(list(shown), [list(line) for line in zip(*shown.values(), strict=True)])


def _against_best(row: Row) -> str | None:
    ratio = row.shown(row.ratio_to_best_other)
    return f"{_show(ratio)} of {row.best_other}" if ratio else None


def speed_table(rows: Sequence[Row], baseline: str) -> Table:
    columns: dict[str, Column] = {
        "tokens/s": lambda row: row.tokens_per_second,
        "per user": lambda row: row.tokens_per_second_per_user,
    }
    ratio = "ratio to"
    if _is_open_loop(rows):
        ratio = "speedup over"
        columns["in flight"] = lambda row: row.mean_in_flight
        columns["latency ms, p50 / p99"] = lambda row: (row.latency_ms_median, row.latency_ms_p99)
    columns |= {
        f"{ratio} {baseline}": lambda row: row.shown(row.ratio),
        "verdict": lambda row: row.verdict,
        f"{ratio} best other": _against_best,
        "equal outputs": lambda row: (row.equal_outputs, row.compared_outputs),
        "failed": lambda row: (row.failed, row.requests),
    }
    return _table(rows, columns)


def latency_table(rows: Sequence[Row], baseline: str) -> Table:
    columns: dict[str, Column] = {
        "TTFT ms, p50 / p99": lambda row: (row.first_token_ms_median, row.first_token_ms_p99),
        f"TTFT to {baseline}": lambda row: row.shown(row.first_token_ratio),
        "TPOT ms, p50 / p99": lambda row: (row.per_token_ms_median, row.per_token_ms_p99),
        "accept length": lambda row: row.accept_length,
        "mean depth": lambda row: row.mean_depth,
    }
    return _table(rows, columns)


def replay_table(rows: Sequence[Row]) -> Table:
    def in_bucket(least: int) -> Column:
        return lambda row: next(
            (f"{b.accept_length:.2f} ({b.requests})" for b in row.by_context if b.least == least),
            None,
        )

    columns: dict[str, Column] = {
        "mean prompt": lambda row: row.prompt_tokens,
        "prefix hit rate": lambda row: _percent(row.prefix_hit_rate) or "unknown",
    }
    buckets = sorted({(each.least, each.most) for row in rows for each in row.by_context})
    for number, (least, most) in enumerate(buckets):
        measure = "" if number else "accept length (requests) "
        columns[f"{measure}at {least}-{most}"] = in_bucket(least)
    return _table(rows, columns)


def source_table(rows: Sequence[Row]) -> Table:
    header = [_level_name(rows), "arm", "source of drafts", "share of rounds"]
    header += ["drafts a round", "accepted", "accept length"]
    lines = [
        [
            f"{row.level:g}",
            row.arm,
            each.source,
            _show(_percent(each.share_of_rounds)),
            _show(each.drafts_per_round),
            _show(_percent(each.acceptance_rate)),
            _show(each.accept_length),
        ]
        for row in rows
        for each in row.by_source
        if each.share_of_rounds
    ]
    return Table(header, lines)


def server_table(results: Results) -> Table:
    def memory(used: Memory | None) -> str:
        return _show((used.rss_gb, used.pss_gb)) if used else ""

    header = ["server", "ready in s", "GB when ready, RSS / PSS", "GB at the end, RSS / PSS"]
    lines = [
        [s.arm, f"{s.seconds_to_ready:.1f}", memory(s.memory_when_ready), memory(s.memory_at_end)]
        for s in results.starts
    ]
    return Table(header, lines)


def _csv_value(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4)
    # A spreadsheet would run text that starts like a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def to_csv(rows: Sequence[Row]) -> str:
    depth = max((len(row.acceptance_by_position) for row in rows), default=0)
    lines = []
    for row in rows:
        line = {}
        for field in dataclasses.fields(row):
            name, value = field.name, getattr(row, field.name)
            if field.type == Estimate | None:
                for suffix, part in (("", "value"), ("_low", "low"), ("_high", "high")):
                    line[name + suffix] = getattr(value, part, None)
            elif not isinstance(value, list):
                line[name] = value
        shares = dict(enumerate(row.acceptance_by_position))
        line |= {f"acceptance_at_{n + 1}": shares.get(n) for n in range(depth)}
        for bucket in row.by_context:
            line[f"accept_length_{bucket.least}_to_{bucket.most}"] = bucket.accept_length
        for source in map(dataclasses.asdict, row.by_source):
            prefix = f"source_{source.pop('source')}"
            line |= {f"{prefix}_{name}": value for name, value in source.items()}
        lines.append({name: _csv_value(value) for name, value in line.items()})
    text = io.StringIO()
    header = dict.fromkeys(name for line in lines for name in line)
    writer = csv.DictWriter(text, header, lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()
