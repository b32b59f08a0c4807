"""The report's plots, as PNG. Each has a row of panels for each kind of traffic."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sgl_eagle.bench.report.intervals import NOT_ENOUGH, UNKNOWN
from sgl_eagle.bench.report.notes import title
from sgl_eagle.bench.report.summary import Row, acceptance_by_position, by_traffic
from sgl_eagle.bench.sweep.results import Results

# Grey for the baseline, then Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#555555", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "osD^vPX<>"
_STYLE: Any = {
    "text.parse_math": False,  # A $ in an arm's or a model's name must stay text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": "medium",
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.markersize": 5,
}

Panel = Callable[[Axes, Results, Sequence[Row]], None]


def _series(results: Results, rows: Sequence[Row]) -> Iterator[tuple[list[Row], dict[str, Any]]]:
    """Each arm's rows, and its line style, which is the same in every plot."""
    for number, arm in enumerate(results.settings.arms):
        if own := [row for row in rows if row.arm == arm.name]:
            colour, marker = _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]
            # The legend would skip a label that starts with an underscore.
            yield own, {"color": colour, "marker": marker, "label": f" {arm.name}"}


def _level_name(rows: Sequence[Row]) -> str:
    return "Requests a second" if rows[0].request_rate else "Concurrent requests"


def _level_axis(axes: Axes, rows: Sequence[Row]) -> None:
    levels = sorted({row.level for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(levels, [f"{level:g}" for level in levels])
    axes.minorticks_off()
    axes.set_xlim(levels[0] / 1.3, levels[-1] * 1.3)
    axes.set_xlabel(_level_name(rows))


def _throughput(axes: Axes, results: Results, rows: Sequence[Row]) -> None:
    for own, style in _series(results, rows):
        axes.plot([r.level for r in own], [r.tokens_per_second for r in own], **style)
    _level_axis(axes, rows)
    axes.set_ylim(bottom=0)
    axes.set_ylabel("Output tokens/s")


def _latency(axes: Axes, results: Results, rows: Sequence[Row]) -> None:
    for own, style in _series(results, [row for row in rows if row.latency_ms_median]):
        axes.plot([r.level for r in own], [r.latency_ms_median or 0 for r in own], **style)
    _level_axis(axes, rows)
    axes.set_ylim(bottom=0)
    axes.set_ylabel("Median latency, ms")


def _ratio(axes: Axes, results: Results, rows: Sequence[Row]) -> None:
    axes.axhline(1, color=_COLOURS[0], linewidth=1)
    series = list(_series(results, [row for row in rows if row.ratio]))
    for number, (own, style) in enumerate(series):
        # The arms are moved apart a little, so that their error bars do not overlap.
        offset = 1.04 ** (number - (len(series) - 1) / 2)
        ratios = [ratio for row in own if (ratio := row.shown(row.ratio))]
        # matplotlib draws no bar for NaN. One of length 0 would look like an exact figure.
        bars = [
            [math.nan if ratio.low is None else ratio.value - ratio.low for ratio in ratios],
            [math.nan if ratio.high is None else ratio.high - ratio.value for ratio in ratios],
        ]
        places, values = [row.level * offset for row in own], [ratio.value for ratio in ratios]
        axes.errorbar(places, values, bars, capsize=2, elinewidth=1, **style)
        hollow = [n for n, row in enumerate(own) if row.verdict == UNKNOWN]
        axes.plot(places, values, markevery=hollow, linestyle="", mfc="white", zorder=3, **style)
    if any(row.verdict == UNKNOWN for row in rows):
        axes.text(0.02, 0.02, f"Hollow: {NOT_ENOUGH}", size="small", transform=axes.transAxes)
    # One wild interval must not flatten the rest.
    low, high = axes.get_ylim()
    most = max([1, *(row.ratio.value for row in rows if row.ratio)])
    axes.set_ylim(max(low, 0), min(high, 1.5 * most))
    _level_axis(axes, rows)
    name = "Speedup over" if results.settings.request_rate else "Ratio to"
    axes.set_ylabel(f"{name} {results.baseline}, with 95% interval")


def _per_user(axes: Axes, results: Results, rows: Sequence[Row]) -> None:
    for own, style in _series(results, [row for row in rows if row.tokens_per_second_per_user]):
        points = [(row.tokens_per_second_per_user or 0, row.tokens_per_second) for row in own]
        axes.plot(*zip(*points, strict=True), **style)
        for row, point in zip(own, points, strict=True):
            label = {"color": style["color"], "fontsize": "x-small"}
            axes.annotate(f"{row.level:g}", point, (4, 4), textcoords="offset points", **label)
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.set_xlabel(f"Tokens/s per user (labels: {_level_name(rows).lower()})")
    axes.set_ylabel("Output tokens/s in all")


def _acceptance(axes: Axes, results: Results, rows: Sequence[Row]) -> None:
    points, depth = {row.point for row in rows}, 0
    for own, style in _series(results, rows):
        cells = [cell for cell in results.cells if cell.arm == own[0].arm and cell.point in points]
        if shares := acceptance_by_position(cells):
            axes.plot(range(1, len(shares) + 1), shares, **style)
            depth = max(depth, len(shares))
    if not depth:
        axes.text(0.5, 0.5, "No arm reported drafts", ha="center", transform=axes.transAxes)
    axes.set_xticks(range(1, depth + 1, 1 + depth // 17))
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Draft position")
    axes.set_ylabel("Accepted, of the rounds that drafted it")


def _draw(results: Results, rows: Sequence[Row], panels: Sequence[Panel]) -> bytes:
    parts = by_traffic(rows)
    figure = Figure((2.2 + 4.4 * len(panels), 0.8 + 3.6 * len(parts)), layout="constrained")
    grid = figure.subplots(len(parts), len(panels), squeeze=False)
    legend: dict[str, Any] = {}
    for line, (traffic, own) in zip(grid, parts.items(), strict=True):
        for axes, panel in zip(line, panels, strict=True):
            panel(axes, results, own)
            axes.set_title(traffic)
        handles, labels = line[0].get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    heading = textwrap.fill(title(results), 65 * len(panels))
    figure.suptitle(heading, fontsize="medium", fontweight="bold")
    if legend:
        columns = min(len(legend), 4 * len(panels))
        figure.legend(
            list(legend.values()), list(legend), loc="outside lower center", ncols=columns
        )
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return image.getvalue()


def draw_plots(results: Results, rows: Sequence[Row]) -> dict[str, bytes]:
    compared = any(row.ratio for row in rows)
    # Below saturation, an open loop's throughput is only the offered load.
    first = _latency if results.settings.request_rate else _throughput
    plots: dict[str, list[Panel]] = {
        "throughput": [first, _ratio] if compared else [first],
        "per_user": [_per_user],
        "acceptance": [_acceptance],
    }
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return {name: _draw(results, rows, panels) for name, panels in plots.items()}
