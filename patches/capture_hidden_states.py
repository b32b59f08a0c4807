"""SGLang returns a prompt's hidden states only for its last prefill chunk, and only as JSON.

A drafter trained on them would see rows that belong to other tokens.
"""

from sgl_eagle.patching import InsertAfter, Patch, Prepend

PATCH = Patch(
    purpose="Give one hidden state per token, as tensors for drafter extract",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file="srt/managers/req.py",
            scope="Req.__init__",
            anchor="self.return_hidden_states = return_hidden_states",
            code="self.hidden_state_chunks = []",
        ),
        InsertAfter(
            file="srt/model_executor/model_runner_components/spec_aux_hidden_state.py",
            scope="_resolve_capture_only_aux_hidden_state",
            anchor="config.eagle_aux_hidden_state_layer_ids = ...",
            code="""
                from sgl_eagle.runtime.hidden_states import name_outputs

                name_outputs(config)
            """,
        ),
        # A cached prefix has no hidden states.
        Prepend(
            file="srt/managers/req.py",
            scope="Req._compute_max_prefix_len",
            code="""
                if self.return_hidden_states is True and not self.hidden_states:
                    return 0
            """,
        ),
        InsertAfter(
            file="srt/managers/scheduler_components/batch_result_processor.py",
            anchor="hidden_state_offset += extend_input_len",
            code="""
                if req.return_hidden_states is True:
                    from sgl_eagle.runtime.hidden_states import capture_prefill

                    capture_prefill(req, logits_output, slice(start, hidden_state_offset), store)
                    return hidden_state_offset
            """,
        ),
    ),
)
