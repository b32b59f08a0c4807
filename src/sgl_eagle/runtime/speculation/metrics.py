"""Acceptance metrics that are updated every round, and stay right while the depth changes."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any, get_args

from sglang.srt.runtime_context import get_parallel, get_spec

from sgl_eagle.runtime.speculation.policy.depths import Reason
from sgl_eagle.runtime.speculation.stats import Proposal, RoundStats, proposal

logger = logging.getLogger(__name__)


def correct_proposed_drafts(meta_info: dict[str, Any], proposed: int | None) -> None:
    """Replace SGLang's estimate in a finished request's statistics by the count."""
    if proposed is not None and "spec_num_proposed_drafts" in meta_info:
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = meta_info["spec_num_correct_drafts"] / max(proposed, 1)


class _PrometheusMetrics:
    """Our Prometheus metrics, under SGLang's labels."""

    def __init__(self, labels: dict[str, Any]) -> None:
        # Imported late: SGLang sets up multi-process metrics before the first import.
        import prometheus_client as prometheus

        def counter(name: str, text: str, *own_label: str) -> Any:
            return prometheus.Counter(f"sgl_eagle:{name}_total", text, [*labels, *own_label])

        def gauge(name: str, text: str, *own_label: str) -> Any:
            names = [*labels, *own_label]
            return prometheus.Gauge(
                f"sgl_eagle:{name}", text, names, multiprocess_mode="mostrecent"
            )

        self._labels = values = list(labels.values())
        self._proposed = counter("proposed_drafts", "Drafts sent to the target.").labels(*values)
        self._accepted = counter("accepted_drafts", "Drafts that it accepted.").labels(*values)
        self._switches = counter("depth_switches", "Changes of draft depth.").labels(*values)
        self._rounds = counter("rounds", "Decode rounds, counted per request.", "depth")
        self._proposed_at = counter("proposed_by_position", "Rounds drafted this deep.", "position")
        self._accepted_at = counter(
            "accepted_by_position", "Rounds accepted this deep.", "position"
        )
        self._by_source = {
            name: counter(f"{name}_by_source", text, "source")
            for name, text in {
                "rounds": "Rounds that verified this source's drafts, counted per request.",
                "proposed": "Drafts sent to the target.",
                "accepted": "Drafts that it accepted.",
            }.items()
        }
        self._depth = gauge("depth", "The last round's depth.").labels(*values)
        self._reason = gauge("depth_reason", "1 for the reason for that depth.", "reason")
        self._speedup = gauge("estimated_speedup", "Recent speed over that of plain decoding.")

    def record_reason(self, reason: str) -> None:
        for each in get_args(Reason):
            self._reason.labels(*self._labels, each).set(each == reason)

    def record_speedup(self, speedup: float) -> None:
        self._speedup.labels(*self._labels).set(speedup)

    def record(self, depth: int, switched: bool, proposed: int, accepted: Sequence[int]) -> None:
        self._depth.set(depth)
        self._switches.inc(switched)
        self._proposed.inc(proposed)
        self._accepted.inc(sum(accepted))
        self._rounds.labels(*self._labels, depth).inc(len(accepted))
        for at in range(1, depth + 1):
            self._proposed_at.labels(*self._labels, at).inc(len(accepted))
            self._accepted_at.labels(*self._labels, at).inc(sum(run >= at for run in accepted))

    def record_sources(self, added: dict[str, Counter[str]]) -> None:
        for source, counts in added.items():
            for name, count in counts.items():
                self._by_source[name].labels(*self._labels, source).inc(count)


class AcceptanceMetrics:
    """Updates SGLang's metrics after every round. SGLang itself waits for its next log line."""

    def __init__(self, reporter: Any) -> None:
        self._reporter = reporter
        self.rounds = RoundStats()
        self.proposed = 0  # drafts proposed in SGLang's current log interval
        self._warned = False
        self._reason: str | None = None
        self._speedup: float | None = None

    @cached_property
    def _prometheus(self) -> _PrometheusMetrics:
        return _PrometheusMetrics(self._reporter.metrics_collector.labels)

    def record(self, live: Sequence[bool], result: Any) -> None:
        """Count a round, in SGLang's metrics too. `live` is False for a row that had finished."""
        reporter, spec, requests = self._reporter, get_spec(), sum(live)
        if not requests:
            return
        accepted = list(compress(result.num_correct_drafts_per_req_cpu or [], live))
        reporter.update_spec_metrics(
            requests,
            sum(accepted),
            num_accept_tokens=sum(accepted) + requests * result.num_non_draft_tokens_per_req,
            num_block_accept_tokens=result.num_block_accept_tokens,
            num_cap_tokens=result.num_cap_tokens,
        )
        drafts = (result.speculative_num_draft_tokens or 1) - 1
        is_tree = (spec.speculative_eagle_topk or 1) > 1 and "EAGLE" in spec.speculative_algorithm
        depth = spec.speculative_num_steps if is_tree else drafts
        switches = self.rounds.switches
        self.rounds.record(depth, accepted)
        by_source = self._record_sources(live, result, drafts, accepted) if drafts else {}
        self._warn_of_a_wrong_drafter()
        reason_before = self._reason
        self._reason, self._speedup = result.depth_reason, result.estimated_speedup

        interval_is_new = reporter.spec_num_forward_ct == requests
        self.proposed = requests * drafts + (0 if interval_is_new else self.proposed)
        if reporter.current_scheduler_metrics_enabled:
            switched = self.rounds.switches > switches
            self._prometheus.record(depth, switched, requests * drafts, accepted)
            self._prometheus.record_sources(by_source)
            if self._reason != reason_before:
                self._prometheus.record_reason(result.depth_reason)
            if self._speedup is not None:
                self._prometheus.record_speedup(self._speedup)
            stats, collector = reporter.stats, reporter.metrics_collector
            stats.spec_accept_length = (
                reporter.spec_num_accept_tokens / reporter.spec_num_forward_ct
            )
            stats.spec_accept_rate = reporter.spec_num_correct_drafts / max(self.proposed, 1)
            collector._log_gauge(collector.spec_accept_length, stats.spec_accept_length)
            collector._log_gauge(collector.spec_accept_rate, stats.spec_accept_rate)

    def _record_sources(
        self, live: Sequence[bool], result: Any, drafts: int, accepted: Sequence[int]
    ) -> dict[str, Counter[str]]:
        if result.lookups is None:
            self.rounds.record_first_drafts(count > 0 for count in accepted)
            proposed = [Proposal("drafter", drafts)] * len(accepted)
            return self.rounds.record_sources(proposed, accepted)
        lookups, steps = list(compress(result.lookups, live)), result.drafter_steps
        if steps:  # The drafter is judged even where a copy took its place.
            pairs = zip(lookups, compress(result.output_ids, live), strict=True)
            self.rounds.record_first_drafts(run[:1] == [each.first_draft] for each, run in pairs)
        proposals = [proposal(lookup, drafts, steps) for lookup in lookups]
        return self.rounds.record_sources(proposals, accepted)

    def record_running(self, requests: Sequence[Any], result: Any) -> None:
        """`record` for SGLang 0.5.23, whose scheduler does not list the live rows."""
        self.record([not (each.finished() or each.is_retracted) for each in requests], result)

    def _warn_of_a_wrong_drafter(self) -> None:
        if self._warned or not self.rounds.drafter_looks_wrong:
            return
        self._warned = True
        drafter = get_spec().speculative_draft_model_path
        if drafter is not None and get_parallel().tp_rank == 0:
            logger.warning(
                "Almost no drafts are accepted, so the drafter may not fit this model. Run: "
                "sgl-eagle drafter check %s --target MODEL",
                drafter,
            )

    def summary(self) -> dict[str, Any]:
        """The `speculation` of `/server_info`."""
        verdict = {"depth_reason": self._reason, "estimated_speedup": self._speedup}
        return self.rounds.summary() | verdict

    @property
    def mean_length(self) -> float | None:
        """The accept length: tokens per round since the last cache flush."""
        reporter = self._reporter
        rounds = reporter.spec_total_num_forward_ct + reporter.spec_num_forward_ct
        tokens = reporter.spec_total_num_accept_tokens + reporter.spec_num_accept_tokens
        return tokens / rounds if rounds else None
