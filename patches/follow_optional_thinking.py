"""SGLang's scheduler takes a request to think from its first token or not at all. Many prompts
leave that to the model, so its token count is wrong, and its grammar can wait for ever."""

from sgl_eagle.patching import InsertAfter, InsertBefore, Patch, Prepend

RESULTS = "srt/managers/scheduler_components/batch_result_processor.py"

PATCH = Patch(
    purpose="Count reasoning tokens and apply grammars by whether the model did start thinking",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream does each for one other model",
    edits=(
        *(
            InsertAfter(
                file=f"srt/entrypoints/openai/{handler}.py",
                anchor="set_request_reasoning_end_token_ids(...)",
                code="self._reasoning.tell_scheduler(request, sampling_params)",
            )
            for handler in ("serving_chat", "serving_responses")
        ),
        InsertAfter(
            file="srt/managers/req.py",
            scope="Req.__init__",
            anchor="self.reasoning_tokens = 0",
            code="""
                self.reasoning_read = 0
                self.reasoning_opening = ""
            """,
        ),
        Prepend(
            file=RESULTS,
            code="from sgl_eagle.runtime.reasoning.scheduling import count_reasoning, opening_tag",
        ),
        InsertBefore(
            file=RESULTS,
            anchor="if not req.require_reasoning: ...",
            code="""
                if tag := opening_tag(req):
                    return count_reasoning(req, tag, self.model_config)
            """,
        ),
        InsertBefore(
            versions=">=1",
            file="srt/constrained/grammar_manager.py",
            scope="GrammarManager._apply_request_reasoning_config",
            anchor="thinking_budget = ...",
            code="""
                from sgl_eagle.runtime.reasoning.scheduling import let_grammar_start_at_once

                let_grammar_start_at_once(req, self.grammar_backend.grammar_backend)
            """,
        ),
    ),
)
