"""In SGLang, a stop string later in an accepted run can beat an earlier stop or end token."""

from sgl_eagle.patching import InsertBefore, Patch, ReplaceExpression

PATCH = Patch(
    purpose="Stop a speculating request where plain decoding would stop",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        InsertBefore(
            file="srt/managers/req.py",
            scope="Req.update_finish_state",
            anchor="if self._check_str_based_finish(new_accepted_len): ...",
            code="""
                if new_accepted_len > 1 and (
                    self.sampling_params.stop_strs or self.sampling_params.stop_regex_strs
                ):
                    from sgl_eagle.runtime.speculation.stopping import finish_token_by_token

                    return finish_token_by_token(self, new_accepted_len)
            """,
        ),
        # 0.5.23 counts the rest of the run as reasoning.
        ReplaceExpression(
            versions="<1",
            file="srt/managers/scheduler_components/output_streamer.py",
            anchor="req.reasoning_tokens",
            code="min(req.reasoning_tokens, len(req.output_ids_through_stop))",
        ),
    ),
)
