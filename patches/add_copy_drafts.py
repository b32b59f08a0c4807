"""Let SGLang serve the COPY algorithm, and keep room in the KV cache for wide rounds."""

from sgl_eagle.patching import Append, InsertAfter, InsertBefore, Patch, Prepend, ReplaceExpression

PATCH = Patch(
    purpose="Add --speculative-algorithm COPY, and keep room in the KV cache for wide rounds",
    versions="==1.0.1",
    upstream="specific to sgl-eagle",
    edits=(
        Append(
            file="srt/speculative/spec_info.py",
            code="""
                from sgl_eagle.runtime.speculation.copying.algorithm import register_copy_algorithm

                register_copy_algorithm()
            """,
        ),
        ReplaceExpression(
            file="srt/speculative/adaptive_spec_params.py",
            scope="adaptive_unsupported_reason",
            anchor='("EAGLE", "EAGLE3")',
            code='("EAGLE", "EAGLE3", "COPY")',
        ),
        # SGLang would keep a KV cache for the model's MTP head, which COPY does not load.
        Prepend(
            file="srt/model_executor/model_runner_components/spec_aux_hidden_state.py",
            scope="_resolve_eagle_aux_hidden_state",
            code="""
                if not spec_algorithm.has_draft_model():
                    return
            """,
        ),
        InsertAfter(
            file="srt/managers/utils.py",
            scope="GenerationBatchResult.copy_to_cpu",
            anchor="self.next_token_ids = _async_d2h(self.next_token_ids)",
            code="""
                if self.pending_lookup is not None:
                    self.pending_lookup.map_device_tensors(_async_d2h)
            """,
        ),
        # SGLang allocates two rounds ahead, and would abort a lone request that fills the KV cache.
        InsertBefore(
            file="srt/managers/scheduler.py",
            scope="Scheduler.init_req_max_new_tokens",
            anchor="retirement = window_retirement(...)",
            code="""
                from sgl_eagle.runtime.admission import drafting_reserve

                token_capacity -= drafting_reserve()
            """,
        ),
    ),
)
