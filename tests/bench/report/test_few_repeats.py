"""A sweep with too few repeats says so, and bounded figures keep to their bounds."""

import json
import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from sgl_eagle.bench.report import plots
from sgl_eagle.bench.report.advice import advise
from sgl_eagle.bench.report.intervals import UNKNOWN, Estimate, ratio_of_sums, repeats_needed
from sgl_eagle.bench.report.render import SweepReport
from sgl_eagle.bench.report.summary import accept_length, summarise
from sgl_eagle.bench.sweep.results import CellDrafts, load

ROOT = Path(__file__).parents[3]


def noisy(sweep_of, ratios, spread, repeats, seed=0):
    """`ratios` has each arm's true ratio, and `spread` the noise, at 1 user and at 2."""
    rng = random.Random(seed)

    def speed(arm, users, _):
        return ratios.get(arm, [1, 1])[users - 1] * rng.lognormvariate(0, spread[users - 1])

    return sweep_of(list(ratios), speed, concurrency=[1, 2], repeats=repeats)


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize(("ratio", "spread"), [(1.28, 1), (0.5, 0.001)], ids=["wild", "lucky"])
def test_two_repeats_settle_nothing_in_any_form(tmp_path, sweep_of, repeats, ratio, spread):
    ratios = {"on": [ratio] * 2, "auto": [ratio] * 2}
    report = SweepReport(noisy(sweep_of, ratios, [spread] * 2, [repeats] * 2))
    report.write(tmp_path)
    compared = [row for row in report.data()["rows"] if row["arm"] != "off"]
    assert {row["verdict"] for row in compared} == {"too few repeats"}
    needed = max(row["repeats_needed"] for row in compared)
    assert report.data()["advice"]["greedy"]["serve"] is None
    page = (tmp_path / "report.html").read_text()
    for text in (report.text(), page, json.dumps(report.data())):
        assert "not enough repeats to tell at 1, 2" in text and f"--repeats {needed} " in text
        assert "sgl-eagle serve" not in text and "No crossover" not in text
    assert not re.search(r"\d \[\d", report.text() + page)


def test_the_plot_marks_them_and_draws_no_bar(sweep_of):
    results = noisy(sweep_of, {"auto": [1.3, 1.3]}, [0.01, 1], [6, 2])
    axes = Figure().subplots()
    plots._ratio(axes, results, summarise(results))
    (bars,) = axes.containers[0].lines[2]
    assert [len(segment) for segment in bars.get_segments()] == [2, 0]
    assert axes.lines[-1].get_markevery() == [1]
    assert axes.texts[0].get_text() == "Hollow: not enough repeats to tell"


@pytest.mark.parametrize(
    ("ratios", "spread", "flags"),
    [
        ({"auto": [1.5, 1]}, [0.01, 0.8], "--speculation=auto"),
        ({"auto": [1, 0.5]}, [0.8, 0.01], None),
        ({"on": [1.5, 1], "auto": [0.5, 1]}, [0.01, 0.8], None),
        ({"auto": [0.5, 0.5]}, [0.01, 0.01], "--speculation=off"),
        ({"auto": [1, 1]}, [0.01, 0.01], "--speculation=auto"),
    ],
)
def test_only_verdicts_speak_against_the_default(sweep_of, ratios, spread, flags):
    results = noisy(sweep_of, ratios, spread, [4, 4])
    assert advise(results, summarise(results)).serve == (flags and f"sgl-eagle serve m {flags}")


@pytest.mark.parametrize("repeats", [2, 4])
@pytest.mark.parametrize("spread", [0.1, 0.4])
def test_the_advised_repeats_mostly_do(repeats, spread):
    rng = np.random.default_rng(repeats)

    def measure(count):
        a, b = rng.lognormal(0, spread, (2, count))
        return ratio_of_sums([a], [b])

    verdicts = [measure(repeats_needed(measure(repeats), repeats)).verdict for _ in range(200)]
    assert verdicts.count(UNKNOWN) < 200 * (0.4 if repeats == 2 else 0.25)


@pytest.mark.parametrize("depth", [1, 3, 15, None], ids=str)
def test_accept_length_is_cut_to_its_bounds_and_no_further(sweep_of, depth):
    rng, widest, cut = random.Random(depth or 0), min(depth or math.inf, 9) + 1, 0
    cells = sweep_of([], lambda *_: 1, concurrency=[1], repeats=[5]).cells
    for _ in range(100):
        own = cells[: rng.randint(2, 5)]
        rounds = [rng.randint(math.ceil(10 / widest), 10) for _ in own]
        for cell, count in zip(own, rounds, strict=True):
            cell.drafts = CellDrafts(rounds=count, proposed_by_position=[count] * (depth or 0))
        free, found = ratio_of_sums([[10] * len(own)], [rounds]), accept_length(own, 11)
        assert found == Estimate(free.value, max(free.low, 1), min(free.high, widest))
        cut += found != free
    assert 0 < cut < 100


def test_a_miscounted_figure_gets_no_interval():
    assert Estimate(0.5, 0.4, 0.6).within(1, 4) == Estimate(0.5)


@pytest.mark.parametrize(
    ("folder", "figures"),
    [
        ("one-user-edits", ["3.96 [3.30, 4.75]", "2.22 [1.94, 2.53]", "1.06 [1.02, 1.10]"]),
        ("steady", ["1.38 [1.25, 1.52]", "0.94 [0.84, 1.05]"]),
        ("peers", ["1.44 [1.19, 1.76]"]),
    ],
)
def test_committed_results_keep_their_figures_and_verdicts(folder, figures):
    text = SweepReport(load(ROOT / "benchmarks/results" / folder)).text()
    assert all(figure in text for figure in figures) and UNKNOWN not in text
