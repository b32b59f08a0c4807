"""Intervals, acceptance, rows and advice, on measurements whose truth is known."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import prometheus_client
import pytest

from sgl_eagle.bench.report.advice import advise
from sgl_eagle.bench.report.intervals import Estimate, ratio_of_sums
from sgl_eagle.bench.report.notes import warnings
from sgl_eagle.bench.report.summary import summarise
from sgl_eagle.bench.sweep.counters import cell_drafts
from sgl_eagle.bench.sweep.results import CellDrafts
from sgl_eagle.client.metrics import prometheus_counters, sglang_counters


@pytest.mark.parametrize("repeats", [3, 6, 20])
def test_the_interval_holds_the_truth_95_times_in_100(repeats):
    rng, held = np.random.default_rng(repeats), 0
    for _ in range(1500):
        shared = rng.lognormal(0, 0.3, repeats)
        a, b = shared * rng.lognormal(0, 0.15, (2, repeats))
        estimate = ratio_of_sums([1.2 * a], [b])
        held += estimate.low < 1.2 < estimate.high
    assert 0.93 < held / 1500 < 0.97


def test_too_little_data_gives_no_interval_and_no_verdict():
    assert ratio_of_sums([[4]], [[4]]) == Estimate(1.0)
    assert ratio_of_sums([[9]], [[1]]).verdict == "too few repeats"
    assert ratio_of_sums([[0, 0]], [[1, 1]]) is ratio_of_sums([[]], [[]]) is None


def test_acceptance_at_a_fixed_depth_comes_from_histograms():
    drafts = cell_drafts(Counter(), Counter(), [[5, 3, 0, 2], [1, 1], []], 22, fixed_depth=3)
    assert drafts == CellDrafts(
        rounds=12, proposed_by_position=[12] * 3, accepted_by_position=[6, 2, 2]
    )
    assert cell_drafts(Counter(), Counter(), [[5, 3]], 11, None) == CellDrafts(rounds=8)
    assert cell_drafts(Counter(), Counter(), [[], []], 11, None) is None


def test_acceptance_at_a_changing_depth_comes_from_the_servers_totals():
    def totals(switches, proposed, accepted):
        figures = {"proposed_by_position": proposed, "accepted_by_position": accepted}
        state = {"speculation": {"switches": switches, **figures}}
        return sglang_counters({"internal_states": [state, state]})

    drafts = cell_drafts(totals(0, [10], [4]), totals(1, [15, 2], [7, 1]), [[24, 4, 2]], 38, 3)
    assert drafts == CellDrafts(
        rounds=30, proposed_by_position=[10, 4], accepted_by_position=[6, 2], switches=2
    )


def test_vllms_counters_are_summed_over_engines():
    registry = prometheus_client.CollectorRegistry()
    drafts, accepted = (
        prometheus_client.Counter(f"vllm:spec_decode_num_{name}", "", labels, registry=registry)
        for name, labels in (
            ("drafts", ["engine"]),
            ("accepted_tokens_per_pos", ["engine", "position"]),
        )
    )

    def after_work():
        for engine in "01":
            drafts.labels(engine).inc(10)
            for position, count in enumerate([6, 3]):
                accepted.labels(engine, position).inc(count)
        return prometheus_counters(prometheus_client.generate_latest(registry).decode())

    # 20 drafted rounds give 38 tokens, so 5 rounds were not drafted.
    assert cell_drafts(after_work(), after_work(), [[]], 43, None) == CellDrafts(
        rounds=25, proposed_by_position=[20, 20], accepted_by_position=[12, 6]
    )


def test_a_rows_figures(sweep_of):
    speeds = {"off": 22, "on": 44}
    results = sweep_of(["on"], lambda arm, *_: speeds[arm], concurrency=[2], repeats=[4])
    for cell in results.cells:
        if cell.arm == "on":
            cell.drafts = CellDrafts(
                rounds=10, proposed_by_position=[8, 4], accepted_by_position=[7, 3]
            )
    results.cells[1].outputs[0] = "other"
    off, on = rows = summarise(results)
    assert (off.tokens_per_second, off.tokens_per_second_per_user) == (22, 12.5)
    assert (off.first_token_ms_median, off.per_token_ms_p99, off.ratio) == (200, 80, None)
    assert (on.ratio.value, on.first_token_ratio.value, on.accept_length.value) == (2, 0.5, 2)
    assert (on.mean_depth, on.acceptance_by_position) == (1.2, [7 / 8, 3 / 4])
    assert (on.equal_outputs, on.compared_outputs) == (7, 8)
    assert "on: 1 of 8 outputs differ" in warnings(results, rows)[0]


@pytest.mark.parametrize("side_by_side", [1, 2, 3, 9])
def test_a_machine_that_slows_down_does_not_bias_the_ratios(sweep_of, side_by_side):
    truth = {"off": 1, "on": 1.2, "auto": 1.5, "on:depth=1": 1.25}
    results = sweep_of(
        list(truth),
        lambda arm, _, step: truth[arm] / (1 + step / 50),
        side_by_side,
        concurrency=[1],
        repeats=[24],
    )
    _, *rows = summarise(results)
    assert [row.ratio.value for row in rows] == pytest.approx([1.2, 1.5, 1.25], rel=0.005)
    assert rows[1].best_other == "on:depth=1"
    assert rows[1].ratio_to_best_other.value == pytest.approx(1.2, rel=0.005)


def test_an_arm_that_fails_requests_never_wins(sweep_of):
    results = sweep_of(["on"], lambda arm, *_: 1 + (arm == "on"))
    cell = next(cell for cell in results.cells if cell.arm == "on" and cell.concurrency == 4)
    cell.tokens[0], cell.outputs[0], cell.errors = 0, None, {"answered 503": 1}
    rows = summarise(results)
    assert [(row.failed, row.verdict) for row in rows if row.arm == "on"] == [
        (0, "faster"),
        (1, "failed requests"),
        (0, "faster"),
    ]
    assert warnings(results, rows) == ["on: 1 requests failed, 1 with: answered 503"]
    assert advise(results, rows).serve.endswith("--speculation=off")


CAPPED = "--speculation=on --speculative-disable-batch-threshold="


@pytest.mark.parametrize(
    ("ratios", "flags", "finding"),
    [
        ({"on": [1.4, 1.2, 0.7]}, f"{CAPPED}4", "The crossover is between 4 and 16."),
        ({"on": [1.4, 0.99, 0.7]}, f"{CAPPED}1", "faster at 1; within noise at 4; slower at 16"),
        ({"on": [1.4, 1.3, 1.2]}, "--speculation=on", "No crossover"),
        ({"on": [1, 1, 1]}, "--speculation=off", "within noise at 1, 4, 16"),
        ({"stock": [1.4, 1.2, 0.7]}, "--speculation=off", "between 4 and 16"),
        ({"on": [1.4, 1.2, 0.7], "auto": [1.39, 1.2, 1]}, "--speculation=auto", "between"),
        ({"on": [1.4, 1.2, 0.7], "auto": [1.15, 1.2, 1]}, f"{CAPPED}4", "between"),
    ],
)
def test_advice(sweep_of, ratios, flags, finding):
    noise = defaultdict(lambda: itertools.cycle([0.95, 1.05]))

    def speed(arm, users, _):
        if arm == "off":
            return 1
        swing = next(noise[arm, users]) ** (-1 if arm == "auto" else 1)
        return ratios[arm][[1, 4, 16].index(users)] * swing

    results = sweep_of(list(ratios), speed, repeats=[8, 8, 8])
    advice = advise(results, summarise(results))
    assert advice.serve == f"sgl-eagle serve m {flags}"
    assert finding in advice.findings[0]


def test_one_repeat_gives_no_advice(sweep_of):
    results = sweep_of(["on"], lambda arm, *_: 1 + (arm == "on"), repeats=[1, 1, 1])
    assert advise(results, summarise(results)).serve is None
