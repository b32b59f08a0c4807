"""From cells to figures: one row for each arm at each point. Pure."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sgl_eagle.bench.report.breakdown import (
    ContextBucket,
    SourceFigures,
    by_context,
    by_source,
    prefix_hit_rate,
    quotient,
)
from sgl_eagle.bench.report.intervals import (
    MIN_REPEATS,
    UNKNOWN,
    Estimate,
    ratio_of_sums,
    repeats_needed,
)
from sgl_eagle.bench.sweep.arms import is_auto
from sgl_eagle.bench.sweep.results import Cell, Point, Results

FAILED = "failed requests"

# By repeat: an arm's cell, and the baseline's that got the same requests.
Pairs = dict[int, tuple[Cell, Cell]]


@dataclass
class Row:
    """Ratios, `verdict` and `equal_outputs` are against the baseline. None means not known."""

    temperature: float
    context: int
    concurrency: int
    arm: str
    repeats: int
    requests: int
    failed: int
    prompt_tokens: float | None
    output_tokens: float | None
    tokens_per_second: float
    tokens_per_second_per_user: float | None
    first_token_ms_median: float | None
    first_token_ms_p99: float | None
    per_token_ms_median: float | None
    per_token_ms_p99: float | None
    accept_length: Estimate | None
    mean_depth: float | None
    switches: int | None
    acceptance_by_position: list[float]
    ratio: Estimate | None = None
    verdict: str | None = None
    first_token_ratio: Estimate | None = None
    equal_outputs: int | None = None
    compared_outputs: int | None = None
    # For an auto arm: the fastest arm that is neither auto nor the baseline.
    best_other: str | None = None
    ratio_to_best_other: Estimate | None = None
    request_rate: float | None = None
    # From a request's send, or in an open loop its scheduled arrival, to its last token.
    latency_ms_median: float | None = None
    latency_ms_p99: float | None = None
    mean_in_flight: float | None = None
    queued: int = 0
    prefix_hit_rate: float | None = None
    # Set where the verdict is that the repeats are too few.
    repeats_needed: int | None = None
    by_context: list[ContextBucket] = field(default_factory=list)
    by_source: list[SourceFigures] = field(default_factory=list)

    @property
    def point(self) -> Point:
        return Point(self.temperature, self.context, self.concurrency, self.request_rate or 0)

    @property
    def level(self) -> float:
        """What a sweep varies: requests a second in an open loop, and users in a closed one."""
        return self.request_rate or self.concurrency

    def shown(self, ratio: Estimate | None) -> Estimate | None:
        """One of the row's ratios, as tables and plots give it: less a meaningless interval."""
        if ratio and ratio.high and (self.repeats < MIN_REPEATS or ratio.high > 10 * ratio.value):
            return Estimate(ratio.value)
        return ratio


def _total(lists: Iterable[Sequence[int]]) -> list[int]:
    return [sum(column) for column in itertools.zip_longest(*lists, fillvalue=0)]


def acceptance_by_position(cells: Iterable[Cell]) -> list[float]:
    """The acceptance rate of each draft position, among the rounds that drafted it."""
    drafts = [cell.drafts for cell in cells if cell.drafts]
    proposed = _total(each.proposed_by_position for each in drafts)
    accepted = _total(each.accepted_by_position for each in drafts)
    return [hits / tries for hits, tries in zip(accepted, proposed, strict=False) if tries]


def _widest_round(cells: Sequence[Cell], max_tokens: int) -> int:
    """The most tokens that a round can give. Where no depth is told, only the reply bounds it."""
    drafts = [cell.drafts for cell in cells if cell.drafts]
    depth = max(len(each.proposed_by_position) for each in drafts)
    return min(depth + 1 if depth else max_tokens, max_tokens - 1)


def accept_length(cells: Sequence[Cell], max_tokens: int) -> Estimate | None:
    """Tokens per round. A reply's first token comes from the prefill, not from a round."""
    counts = [
        (sum(tokens - 1 for tokens in cell.tokens if tokens), cell.drafts.rounds)
        for cell in cells
        if cell.drafts
    ]
    length = ratio_of_sums([[n for n, _ in counts]], [[rounds for _, rounds in counts]])
    return length and length.within(1.0, float(_widest_round(cells, max_tokens)))


def _served(cell: Cell) -> list[tuple[int, float, float]]:
    """Each successful request's tokens, and the times of its first and last token in ms."""
    requests = zip(cell.tokens, cell.first_token_ms, cell.last_token_ms, strict=True)
    return [request for request in requests if request[0]]


def _percentile(values: Sequence[float], percent: int) -> float | None:
    return float(np.percentile(values, percent)) if values else None


def _row(point: Point, arm: str, cells: list[Cell], max_tokens: int) -> Row:
    served = [request for cell in cells for request in _served(cell)]
    ttft = [first for _, first, _ in served]
    latencies = [last for _, _, last in served]
    seconds = sum(cell.seconds for cell in cells)
    decodes = [(tokens - 1, last - first) for tokens, first, last in served if tokens > 1]
    tpot = [ms / tokens for tokens, ms in decodes]
    output = sum(tokens for tokens, _, _ in served)
    drafts = [cell.drafts for cell in cells if cell.drafts]
    with_depth = [each for each in drafts if each.proposed_by_position or each.switches is not None]
    switches = [each.switches for each in drafts if each.switches is not None]
    return Row(
        point.temperature,
        point.context,
        point.concurrency,
        arm=arm,
        repeats=len({cell.repeat for cell in cells}),
        requests=sum(len(cell.outputs) for cell in cells),
        failed=sum(cell.failed for cell in cells),
        prompt_tokens=quotient(sum(cell.prompt_tokens for cell in cells), len(served)),
        output_tokens=quotient(output, len(served)),
        tokens_per_second=output / seconds,
        tokens_per_second_per_user=quotient(
            1000 * sum(tokens for tokens, _ in decodes), sum(ms for _, ms in decodes)
        ),
        first_token_ms_median=_percentile(ttft, 50),
        first_token_ms_p99=_percentile(ttft, 99),
        per_token_ms_median=_percentile(tpot, 50),
        per_token_ms_p99=_percentile(tpot, 99),
        accept_length=accept_length(cells, max_tokens),
        mean_depth=quotient(
            sum(sum(each.proposed_by_position) for each in with_depth),
            sum(each.rounds for each in with_depth),
        ),
        switches=sum(switches) if switches else None,
        acceptance_by_position=acceptance_by_position(cells),
        request_rate=point.request_rate or None,
        latency_ms_median=_percentile(latencies, 50),
        latency_ms_p99=_percentile(latencies, 99),
        mean_in_flight=sum(latencies) / 1000 / seconds,
        queued=sum(cell.queued for cell in cells),
        prefix_hit_rate=prefix_hit_rate(cells),
        by_context=by_context(cells),
        by_source=by_source(cells),
    )


def _seconds_spent(cell: Cell) -> float:
    """In an open loop the arrivals set a cell's length, so the requests' latencies count."""
    return sum(cell.last_token_ms) / 1000 if cell.request_rate else cell.seconds


def _speed_ratio(
    numerators: Sequence[Sequence[Cell]], denominators: Sequence[Sequence[Cell]]
) -> Estimate | None:
    def tokens(sides: Sequence[Sequence[Cell]]) -> list[list[float]]:
        return [[sum(cell.tokens) for cell in cells] for cells in sides]

    def seconds(sides: Sequence[Sequence[Cell]]) -> list[list[float]]:
        return [[_seconds_spent(cell) for cell in cells] for cells in sides]

    return ratio_of_sums(
        tokens(numerators) + seconds(denominators), tokens(denominators) + seconds(numerators)
    )


def _compare(row: Row, pairs: Pairs) -> None:
    ours, theirs = zip(*pairs.values(), strict=True)
    row.ratio = _speed_ratio([ours], [theirs])
    # A server that refuses work can look fast, so no winner is named.
    failed = any(cell.failed for cell in (*ours, *theirs))
    if failed or not row.ratio:
        row.verdict = FAILED
    elif len(pairs) < MIN_REPEATS or row.ratio.verdict == UNKNOWN:
        row.verdict, row.repeats_needed = UNKNOWN, repeats_needed(row.ratio, len(pairs))
    else:
        row.verdict = row.ratio.verdict
    median_ttfts = [
        [_percentile([first for _, first, _ in _served(cell)], 50) or 0 for cell in cells]
        for cells in (ours, theirs)
    ]
    row.first_token_ratio = ratio_of_sums(median_ttfts[:1], median_ttfts[1:])
    same = [
        a == b
        for cell, baseline in pairs.values()
        for a, b in zip(cell.outputs, baseline.outputs, strict=False)
        if a and b
    ]
    row.equal_outputs, row.compared_outputs = sum(same), len(same)


def _between(ours: Pairs, theirs: Pairs) -> Estimate | None:
    """One arm over another, each by way of its own baseline. In one group, the baseline cancels."""
    repeats = sorted(ours.keys() & theirs.keys())
    a, a_baseline, b, b_baseline = (
        [pairs[repeat][side] for repeat in repeats] for pairs in (ours, theirs) for side in (0, 1)
    )
    return _speed_ratio([a, b_baseline], [b, a_baseline])


def _point_rows(results: Results, point: Point, cells: list[Cell]) -> list[Row]:
    baselines = {(cell.group, cell.repeat): cell for cell in cells if cell.arm == results.baseline}
    rows, pairs = [], {}
    for arm in results.settings.arms:
        if own := [cell for cell in cells if cell.arm == arm.name]:
            rows.append(_row(point, arm.name, own, results.settings.max_tokens))
            pairs[arm.name] = {
                cell.repeat: (cell, baselines[cell.group, cell.repeat])
                for cell in own
                if (cell.group, cell.repeat) in baselines
            }
            if arm.name != results.baseline and pairs[arm.name]:
                _compare(rows[-1], pairs[arm.name])
    speeds = {row.arm: row.ratio.value for row in rows if row.ratio and row.verdict != FAILED}
    others = [arm for arm in speeds if not is_auto(arm)]
    for row in rows:
        if others and row.arm in speeds and row.arm not in others:
            row.best_other = max(others, key=speeds.__getitem__)
            row.ratio_to_best_other = _between(pairs[row.arm], pairs[row.best_other])
    return rows


def summarise(results: Results) -> list[Row]:
    by_point = defaultdict(list)
    for cell in results.cells:
        by_point[cell.point].append(cell)
    return [row for p in sorted(by_point) for row in _point_rows(results, p, by_point[p])]


def by_traffic(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows of each temperature and context, under a title."""
    parts = defaultdict(list)
    for row in rows:
        sampling = f"temperature {row.temperature:g}" if row.temperature else "greedy"
        context = f", {row.context:,} tokens of added context" if row.context else ""
        parts[sampling + context].append(row)
    return dict(parts)
