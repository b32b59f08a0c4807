"""What the figures mean for one kind of traffic: the crossover, and how to serve. Pure."""

import itertools
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_eagle.bench.report.intervals import FASTER, NOISE, NOT_ENOUGH, SLOWER, UNKNOWN
from sgl_eagle.bench.report.summary import FAILED, Row
from sgl_eagle.bench.sweep.arms import STOCK, THRESHOLD, is_auto
from sgl_eagle.bench.sweep.results import Arm, Results


@dataclass(frozen=True)
class Advice:
    findings: list[str]
    # The `serve` command to use. None with --url, or if the figures settle nothing yet.
    serve: str | None
    # Why that command, or why there is none.
    reason: str | None


@dataclass(frozen=True)
class _Candidate:
    arm: Arm
    gain: float  # the sum over the concurrency levels of the log ratio to the baseline
    threshold: int | None


def _is_default(arm: Arm) -> bool:
    return arm.name == "auto"


def _finding(rows: Sequence[Row], baseline: str) -> str:
    runs = itertools.groupby(rows, lambda r: NOT_ENOUGH if r.verdict == UNKNOWN else r.verdict)
    parts = [f"{verdict} at {', '.join(f'{r.level:g}' for r in run)}" for verdict, run in runs]
    measure = "in latency, by requests a second" if rows[0].request_rate else "by concurrency"
    text = f"{rows[0].arm} against {baseline}, {measure}: {'; '.join(parts)}."
    faster = [row.level for row in rows if row.verdict == FASTER]
    slower = [row.level for row in rows if row.verdict == SLOWER]
    if faster and slower and max(faster) < min(slower):
        text += f" The crossover is between {max(faster):g} and {min(slower):g}."
    if needed := [f"{r.repeats_needed} repeats at {r.level:g}" for r in rows if r.repeats_needed]:
        return f"{text} At the spread so far, about {', '.join(needed)} would do."
    return text if faster and slower else f"{text} No crossover was found."


def _candidate(arm: Arm, rows: Sequence[Row]) -> _Candidate | None:
    """The arm, capped below the first level at which it loses. None if it then never wins."""
    if any(row.verdict == FAILED for row in rows):
        return None
    kept = list(itertools.takewhile(lambda row: row.verdict != SLOWER, rows))
    capped = len(kept) < len(rows)
    # A threshold is a batch size, which a request rate does not give.
    if capped and (STOCK in arm.flags or rows[0].request_rate):
        return None
    if not any(row.verdict == FASTER for row in kept):
        return None
    gains = list(itertools.accumulate(math.log(row.ratio.value) for row in kept if row.ratio))
    if not capped:
        return _Candidate(arm, gains[-1], None)
    return _Candidate(arm, max(gains), kept[gains.index(max(gains))].concurrency)


def _serve_line(results: Results, arm: Arm, threshold: int | None = None) -> str:
    settings, flags = results.settings, arm.flags
    if threshold is not None:
        own = [int(flag.partition("=")[2]) for flag in flags if flag.startswith(THRESHOLD)]
        flags = [flag for flag in flags if not flag.startswith(THRESHOLD)]
        flags.append(f"{THRESHOLD}={min([threshold, *own])}")
    return shlex.join(["sgl-eagle", "serve", settings.model or "", *settings.serve_flags, *flags])


def _best(
    arms: Sequence[Arm], compared: dict[str, list[Row]], loads: str
) -> tuple[_Candidate | None, str]:
    """How to serve and why. None stands for the baseline."""
    candidates = [each for arm in arms if (each := _candidate(arm, compared[arm.name]))]
    if not candidates:
        reason = f"No arm was shown to pay at {loads}"
        for arm in filter(_is_default, arms):
            if all(row.verdict == NOISE for row in compared[arm.name]):
                return _Candidate(arm, 0, None), f"{reason}, nor was the default shown to lose"
        return None, reason
    # auto follows traffic that the sweep did not try, so it wins unless it was shown to lose.
    for each in candidates:
        own = [row.ratio_to_best_other for row in compared[each.arm.name]]
        beaten = any(ratio and ratio.verdict == SLOWER for ratio in own)
        if is_auto(each.arm.name) and each.threshold is None and not beaten:
            return each, f"{each.arm.name} pays, and no arm was shown to beat it"
    best = max(candidates, key=lambda each: each.gain)
    if best.threshold is None:
        return best, (
            f"{best.arm.name} gained most over these loads, and was not shown to lose at any"
        )
    return best, (
        f"{best.arm.name} gained most, up to concurrency {best.threshold}. The threshold stops "
        "it there; add that as an arm to measure it"
    )


def advise(results: Results, rows: Sequence[Row]) -> Advice:
    baseline, *arms = results.settings.arms
    compared = {arm.name: [r for r in rows if r.arm == arm.name and r.verdict] for arm in arms}
    findings = [_finding(own, baseline.name) for own in compared.values() if own]
    verdicts = {row.verdict for row in rows} - {None, FAILED}
    if baseline.url or not verdicts or len(results.cells) < results.planned_cells:
        return Advice(findings, None, None)
    every = "all of " if results.settings.request_rate else ""
    best, reason = _best(arms, compared, f"{every}these loads")
    if best and _is_default(best.arm) and best.threshold is None:
        return Advice(findings, _serve_line(results, best.arm), reason)
    # Advice against the default needs a verdict at every load, on it and on what would replace it.
    weighed = [arm for arm in arms if best is None or arm == best.arm or _is_default(arm)]
    if needed := [r.repeats_needed for a in weighed for r in compared[a.name] if r.repeats_needed]:
        repeats = max(*needed, *results.settings.repeats)
        return Advice(
            findings,
            None,
            f"There are {NOT_ENOUGH} how to serve, so keep the default. To find out, sweep again "
            f"with --repeats {repeats} and another --out. It takes fewer with a higher "
            "--max-tokens, and with nothing else running",
        )
    arm, threshold = (best.arm, best.threshold) if best else (baseline, None)
    return Advice(findings, _serve_line(results, arm, threshold), reason)
