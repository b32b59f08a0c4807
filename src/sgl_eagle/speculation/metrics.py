"""Acceptance figures that are current, and right while the depth changes."""

from functools import cached_property
from typing import Any


def correct_proposed_drafts(meta_info: dict[str, Any], proposed: int | None) -> None:
    """Replace SGLang's estimate in a finished request's statistics by the count."""
    if proposed is not None and "spec_num_proposed_drafts" in meta_info:
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = meta_info["spec_num_correct_drafts"] / max(proposed, 1)


class Acceptance:
    """Updates SGLang's figures after every round, where it would wait for its next log line."""

    def __init__(self, reporter: Any) -> None:
        self._reporter = reporter
        self.proposed = 0  # in this log interval

    @cached_property
    def _counters(self) -> list[Any]:
        # Imported late: SGLang sets up multi-process metrics before the first import.
        from prometheus_client import Counter

        labels = self._reporter.metrics_collector.labels
        return [
            Counter(f"sgl_eagle:{name}_total", text, labels.keys()).labels(**labels)
            for name, text in (
                ("proposed_drafts", "Draft tokens sent to the target."),
                ("accepted_drafts", "Draft tokens that the target accepted."),
            )
        ]

    def record(self, requests: int, result: Any) -> None:
        """One verify round, which SGLang has just added to its counts for this log interval."""
        reporter = self._reporter
        proposed = requests * ((result.speculative_num_draft_tokens or 1) - 1)
        interval_is_new = reporter.spec_num_forward_ct == requests
        self.proposed = proposed + (0 if interval_is_new else self.proposed)
        if reporter.current_scheduler_metrics_enabled:
            self._counters[0].inc(proposed)
            self._counters[1].inc(result.num_correct_drafts)
            stats, collector = reporter.stats, reporter.metrics_collector
            stats.spec_accept_length = (
                reporter.spec_num_accept_tokens / reporter.spec_num_forward_ct
            )
            stats.spec_accept_rate = reporter.spec_num_correct_drafts / max(self.proposed, 1)
            collector._log_gauge(collector.spec_accept_length, stats.spec_accept_length)
            collector._log_gauge(collector.spec_accept_rate, stats.spec_accept_rate)

    @property
    def mean_length(self) -> float | None:
        """Tokens per round since the last cache flush."""
        reporter = self._reporter
        rounds = reporter.spec_total_num_forward_ct + reporter.spec_num_forward_ct
        tokens = reporter.spec_total_num_accept_tokens + reporter.spec_num_accept_tokens
        return tokens / rounds if rounds else None
