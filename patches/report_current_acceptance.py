"""SGLang updates its acceptance metrics every 40 decode steps, so a short run shows stale ones."""

from sgl_eagle.patching import InsertAfter, Patch, ReplaceExpression, ReplaceStatement

REPORTER = "srt/managers/scheduler_components/metrics_reporter.py"
STATE = "srt/managers/scheduler_components/internal_state.py"

PATCH = Patch(
    purpose="Keep acceptance in /metrics and /server_info current, and count rounds",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file=REPORTER,
            anchor="self.current_scheduler_metrics_enabled = ...",
            code="""
                from sgl_eagle.runtime.speculation.metrics import AcceptanceMetrics

                self.acceptance = AcceptanceMetrics(self)
            """,
        ),
        ReplaceExpression(
            file=REPORTER,
            anchor="self.spec_num_forward_ct * draft_per_round",
            code="self.acceptance.proposed",
        ),
        # Under overlap, a request that has ended runs one more round, which must not count.
        *ReplaceStatement(
            file="srt/managers/scheduler_components/batch_result_processor.py",
            anchor="self.metrics_reporter.update_spec_metrics(...)",
            code="self.metrics_reporter.acceptance.record(still_in_batch_rows, result)",
        ).before("1", code="self.metrics_reporter.acceptance.record_running(batch.reqs, result)"),
        InsertAfter(
            file=STATE,
            scope="SchedulerInternalStateController._add_speculative",
            anchor="accept_length = self._average_accept_length()",
            code='state["speculation"] = scheduler.metrics_reporter.acceptance.summary()',
        ),
        ReplaceExpression(
            file=STATE,
            anchor="self._average_accept_length()",
            code="self.scheduler.metrics_reporter.acceptance.mean_length",
            count=2,
        ),
    ),
)
