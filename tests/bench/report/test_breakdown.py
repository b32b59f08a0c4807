"""The figures of a replay, of the sources of drafts and of an open loop."""

import csv
import io

import pytest

from sgl_eagle.bench.report.breakdown import ContextBucket, SourceFigures
from sgl_eagle.bench.report.render import SweepReport
from sgl_eagle.bench.report.summary import summarise
from sgl_eagle.bench.report.tables import to_csv
from sgl_eagle.bench.sweep.counters import cell_drafts
from sgl_eagle.bench.sweep.results import ReplayFit, ReplaySettings, load
from sgl_eagle.client.metrics import sglang_counters


def counters(scale, copy="copy"):
    sources = {"drafter": (4, 12, 6), copy: (2, 14, 10), "idle": (0, 0, 0)}
    by_source = {
        name: {"rounds": scale * rounds, "proposed": scale * proposed, "accepted": scale * accepted}
        for name, (rounds, proposed, accepted) in sources.items()
    }
    figures = {"switches": 0, "proposed_by_position": [], "accepted_by_position": []}
    states = [{"speculation": figures | {"by_source": by_source}}] * 2 + [{"speculation": figures}]
    return sglang_counters({"internal_states": states})


def replayed(sweep_of, copy="copy"):
    replay = ReplaySettings(max_turns=None)
    results = sweep_of(["auto"], lambda *_: 9, concurrency=[4], repeats=[2], replay=replay)
    for cell in results.cells:
        cell.prompt_lengths, cell.prompt_tokens = [33, 255, 256, 1456], 2000
        cell.cached_tokens = cell.rounds = [None] * 4
        if cell.arm == "auto":
            cell.cached_tokens, cell.rounds = [None, 100, 0, 1400], [None, 6, 4, 2]
            cell.drafts = cell_drafts(counters(1, copy), counters(2, copy), [[20]], 40, None)
    return results


def test_a_replays_figures(sweep_of):
    off, auto = rows = summarise(replayed(sweep_of))
    assert (off.prefix_hit_rate, off.by_context, off.by_source) == (None, [], [])
    assert auto.prefix_hit_rate == 0.75
    assert auto.by_context == [
        ContextBucket(0, 255, 4, 1.25),
        ContextBucket(256, 511, 2, 2.5),
        ContextBucket(1024, 2047, 2, 5),
    ]
    assert auto.by_source == [
        SourceFigures("drafter", 0.4, 3, 0.5, 2.5),
        SourceFigures("copy", 0.2, 7, 10 / 14, 6),
        SourceFigures("idle", 0, None, None, None),
    ]
    names = ("prefix_hit_rate", "accept_length_256_to_511", "source_copy_accept_length")
    lines = csv.DictReader(io.StringIO(to_csv(rows)))
    assert [[line[name] for name in names] for line in lines] == [[""] * 3, ["0.75", "2.5", "6.0"]]


def test_the_report_shows_them_and_unknown_is_not_zero(tmp_path, sweep_of):
    results = replayed(sweep_of, copy="<b>")
    results.servers = {"off": {"engine": "vllm"}}
    results.replay_fit = ReplayFit(context_length=9, kept_turns={3: 2}, not_rendered=["tools"])
    results.save(tmp_path)
    assert load(tmp_path) == results
    report = SweepReport(results)
    report.write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    for text in (report.text(), page):
        for shown in ("unknown", "75.0%", "2.50 (2)", "71.4%", "3 ends after turn 2"):
            assert shown in text
        assert "--enable-prompt-tokens-details" in text and "template ignores tools" in text
    assert "<b>" not in page and "&lt;b&gt;" in page


def test_an_open_loop_is_judged_by_latency(tmp_path, sweep_of):
    levels = {"concurrency": [8, 8], "request_rate": [0.5, 2], "repeats": [4, 4]}
    results = sweep_of(["on"], lambda *_: 11, **levels)
    for cell in results.cells:
        if cell.arm == "on":
            speedup = {0.5: 2, 2: 0.8}[cell.request_rate] + cell.repeat / 1000
            cell.last_token_ms = [ms / speedup for ms in cell.last_token_ms]
            cell.queued = int(cell.request_rate)
    report = SweepReport(results)
    assert {row.tokens_per_second for row in report.rows} == {11}
    assert [row.ratio.value for row in report.rows[1::2]] == pytest.approx([2, 0.8], abs=0.01)
    (section,) = report.sections
    assert "faster at 0.5; slower at 2. The crossover is between 0.5 and 2." in report.text()
    assert {"requests/s", "speedup over off"} < set(section.speed.header)
    assert section.advice.serve.endswith("--speculation=off"), "a rate gives no threshold"
    assert "8 of 32 at 2/s" in report.warnings[0]
    report.write(tmp_path)
    assert "4 at 0.5 requests/s" in (tmp_path / "report.html").read_text()


def test_auto_is_compared_with_itself_without_copies(sweep_of):
    speeds = {"off": 1, "auto": 3, "auto:copy=off": 2, "copy": 1.5}
    _, auto, *_ = summarise(sweep_of(list(speeds), lambda arm, *_: speeds[arm]))
    assert (auto.best_other, auto.ratio_to_best_other.value) == ("auto:copy=off", 1.5)
