"""SGLang drafts the likeliest token at any temperature, in several launches a step.

Let the draft worker pick instead. Ours adds the Gumbel noise that the target will sample with.
"""

from sgl_eagle.patching import (
    Append,
    InsertAfter,
    Patch,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
)

WORKER = "srt/speculative/eagle_worker_v2.py"
GRAPHS = "srt/speculative/eagle_draft_cuda_graph_runner.py"
PREFILL = "EagleDraftWorker._run_draft_extend_for_prefill"
REJECTION = "get_spec().speculative_use_rejection_sampling"

PATCH = Patch(
    purpose="Pick drafts with the target's noise, in one kernel",
    versions="==1.0.1",
    upstream="specific to sgl-eagle",
    edits=(
        # SGLang's own draft worker declines to pick. `DraftPicks` overrides these methods.
        Append(
            file=WORKER,
            scope="EagleDraftWorker",
            code="""
                def picks_drafts(self, greedy):
                    return False

                def has_greedy_graphs(self):
                    return False

                def pick_first(self, logits, batch, lengths):
                    return None
            """,
        ),
        ReplaceStatement(
            file=WORKER,
            scope=PREFILL,
            anchor="probs = renorm_draft_probs(...)",
            code="logits = logits_output.next_token_logits",
        ),
        ReplaceStatement(
            file=WORKER,
            scope=PREFILL,
            anchor="topk_p, topk_index = fast_topk(probs, self.topk, dim=-1)",
            code="""
                topk_p, topk_index = self.pick_first(logits, batch, batch.seq_lens) or fast_topk(
                    renorm_draft_probs(logits, batch.sampling_info, False), self.topk, dim=-1
                )
            """,
        ),
        Prepend(
            file=WORKER,
            scope="EagleDraftWorker._draft_extend_for_decode.stock_extend_tokens",
            code="""
                if picked := self.pick_first(
                    draft_logits_output.next_token_logits, batch, batch_result.new_seq_lens
                ):
                    return None, *picked
            """,
        ),
        # SGLang skips its tree bookkeeping for a chain only if the drafter has no token map.
        InsertAfter(
            file=WORKER,
            scope="EagleDraftWorker.draft_forward",
            anchor="scores = None",
            code="""
                picks = fold is None and self.picks_drafts(greedy)
                if picks and topk1_chain_fits:
                    draft_tokens_topk1 = self.start_chain(draft_tokens_topk1, topk_index)
            """,
        ),
        InsertAfter(
            file=WORKER,
            scope="EagleDraftWorker.draft_forward",
            anchor="maybe_detect_inf(...)",
            code="""
                if picks:
                    topk_p, topk_index = self.pick_next(
                        logits_output.next_token_logits, forward_batch, draft_tokens_topk1, i + 1
                    )
                    hidden_states = logits_output.hidden_states
                    continue
            """,
        ),
        # SGLang has a second set of graphs for greedy batches, but only under rejection sampling.
        InsertAfter(
            file=GRAPHS,
            scope="EAGLEDraftCudaGraphRunner.capture_one_shape",
            anchor="variants = ...",
            code="""
                if self.eagle_worker.has_greedy_graphs():
                    variants = (None, _GREEDY_VARIANT)
            """,
        ),
        ReplaceExpression(
            file=GRAPHS,
            scope="EAGLEDraftCudaGraphRunner._sampling_variant",
            anchor=REJECTION,
            code=f"self.eagle_worker.has_greedy_graphs() or {REJECTION}",
        ),
    ),
)
