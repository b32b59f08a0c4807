"""SGLang's stop strings ignore `min_tokens`, and some are missed or leave their start in the text.

Which were left depended on where each step ended, and so on speculation.
"""

from sgl_eagle.patching import (
    Append,
    InsertAfter,
    InsertBefore,
    Patch,
    Prepend,
    ReplaceExpression,
)

PARAMS = "srt/sampling/sampling_params.py"
REQUEST = "srt/managers/req.py"
STREAMER = "srt/managers/scheduler_components/output_streamer.py"
DETOKENIZER = "srt/managers/incremental_detokenize.py"

PATCH = Patch(
    purpose="Stop only after `min_tokens`, cut at that match, and check the stops themselves",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        *(
            Prepend(file=file, code="from sgl_eagle.runtime.api import stops")
            for file in (PARAMS, REQUEST, STREAMER, DETOKENIZER)
        ),
        *(
            ReplaceExpression(
                file=PARAMS,
                scope="SamplingParams.__post_init__",
                anchor=field,
                code=f"stops.without_empty({field})",
            )
            for field in ("self.stop", "self.stop_regex")
        ),
        InsertBefore(
            file=PARAMS,
            scope="SamplingParams.normalize",
            anchor="parsed_stop_regex = ...",
            code="stops.check_stop_regex(stop_regex)",
        ),
        # A model may spell a stop with more tokens than the tokenizer would: up to one a byte.
        ReplaceExpression(
            file=PARAMS,
            scope="SamplingParams.normalize",
            anchor="tokenizer.encode(stop_str, add_special_tokens=False)",
            code="stop_str.encode()",
        ),
        Append(file=REQUEST, scope="Req", code="matched_tail: Optional[str] = None"),
        # stop_at_first_match has these see one new token at a time.
        ReplaceExpression(
            file=REQUEST,
            scope="Req._check_str_based_finish",
            anchor="stop_str in tail_str",
            code="stops.matches(self, stops.string_start, stop_str, tail_str)",
        ),
        ReplaceExpression(
            file=REQUEST,
            scope="Req._check_str_based_finish",
            anchor="re.search(stop_regex_str, tail_str)",
            code="stops.matches(self, stops.regex_start, stop_regex_str, tail_str)",
        ),
        ReplaceExpression(
            file=STREAMER,
            anchor="req.check_match_stop_str_prefix()",
            code="stops.may_be_in_stop(req)",
        ),
        # A reply that is not streamed is also sent on in pieces, which cannot be taken back.
        InsertAfter(
            file=STREAMER,
            anchor="should_output = len(req.output_ids) % self.default_force_stream_interval == 0",
            code="should_output = should_output and not stops.may_be_in_stop(req)",
        ),
        InsertAfter(
            file=STREAMER,
            anchor="self.finished_reasons.append(...)",
            code="""
                if req.matched_tail and self.output_sink is OutputSink.DETOKENIZER:
                    self.finished_reasons[-1][stops.MATCHED_TAIL] = req.matched_tail
            """,
        ),
        ReplaceExpression(
            file=DETOKENIZER,
            scope="DetokenizeState.step",
            anchor="trim_matched_stop(...)",
            code="stops.trim_last_stop(self, trim_matched_stop, new_text, finished_reason)",
        ),
    ),
)
