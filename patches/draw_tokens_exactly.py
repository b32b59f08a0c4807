"""Draw every sampled token by (seed, position), in verify and in plain decoding.

SGLang ignores seeds under speculation, and on a CPU it verifies greedily at any temperature.
"""

from sgl_eagle.patching import (
    InsertAfter,
    InsertBefore,
    Patch,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
)

VERIFY = "srt/speculative/eagle_utils.py"
BATCH = "srt/sampling/sampling_batch_info.py"
_BEFORE_1 = (
    InsertAfter(
        versions="<1",
        file=VERIFY,
        scope="eagle_sample",
        anchor="target_predict = None",
        code="""
            from sgl_eagle.runtime.speculation.sampling import draw_verify_tokens

            drawn = draw_verify_tokens(
                verify_input, logits_output, next_token_logits, None, sampling_info
            )
        """,
    ),
    ReplaceExpression(
        versions="<1",
        file=VERIFY,
        scope="eagle_sample",
        anchor="sampling_info.is_all_greedy",
        code="drawn is not None or sampling_info.is_all_greedy",
    ),
    ReplaceStatement(
        versions="<1",
        file=VERIFY,
        scope="eagle_sample",
        anchor="target_predict = torch.argmax(next_token_logits, dim=-1)",
        code="target_predict = next_token_logits.argmax(-1) if drawn is None else drawn",
    ),
    # Batches with and without seeds cannot be merged, so every batch has them.
    Prepend(
        versions="<1",
        file=BATCH,
        scope="SamplingBatchInfo.from_schedule_batch",
        code="from sgl_eagle.runtime.speculation.sampling import draws_exactly",
    ),
    ReplaceExpression(
        versions="<1",
        file=BATCH,
        scope="SamplingBatchInfo.from_schedule_batch",
        anchor="enable_deterministic",
        code="enable_deterministic or draws_exactly()",
    ),
    InsertAfter(
        versions="<1",
        file="srt/managers/scheduler_components/request_receiver.py",
        anchor="recv_reqs = self._pull_raw_reqs()",
        code="""
            if recv_reqs:
                from sgl_eagle.runtime.adapter import give_fresh_seeds

                give_fresh_seeds(recv_reqs)
        """,
    ),
)

PATCH = Patch(
    purpose="Sample with one draw per position, so that speculation changes no output",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        # With the target's tokens known, verify is a greedy walk of the tree: ours or SGLang's.
        InsertAfter(
            versions=">=1",
            file=VERIFY,
            scope="_tree_accept",
            anchor="sharded_predict = None",
            code="""
                from sgl_eagle.runtime.speculation.sampling import accept_drafts, draw_verify_tokens

                sharded_predict = draw_verify_tokens(
                    verify_input, logits_output, next_token_logits, vocab_shard, sampling_info
                )
                if accepted := accept_drafts(verify_input, candidates, sharded_predict):
                    return accepted
                if sharded_predict is not None:
                    greedy, vocab_shard = True, None
            """,
        ),
        ReplaceStatement(
            file="srt/layers/sampler.py",
            scope="create_sampler",
            anchor="return Sampler()",
            code="""
                from sgl_eagle.runtime.speculation.sampling import ExactSampler

                return ExactSampler()
            """,
        ),
        InsertBefore(
            versions=">=1",
            file="srt/sampling/sampling_params_pool.py",
            scope="_any_row_with_seed",
            anchor="if not (has_seed & (top_ks > 1)).any(): ...",
            code="""
                from sgl_eagle.runtime.speculation.sampling import batch_needs_seeds

                if batch_needs_seeds(top_ks):
                    return True
            """,
        ),
        # SGLang refuses min-p under speculation.
        Prepend(
            versions=">=1",
            file="srt/managers/scheduler.py",
            scope="Scheduler._handle_generate_request",
            code="from sgl_eagle.runtime.speculation.sampling import draws_exactly",
        ),
        ReplaceExpression(
            versions=">=1",
            file="srt/managers/scheduler.py",
            scope="Scheduler._handle_generate_request",
            anchor="req.sampling_params.min_p > 0",
            code="req.sampling_params.min_p > 0 and not draws_exactly()",
        ),
        # A session's turns are built without their fresh seed, and would all draw with seed 0.
        Prepend(
            versions=">=1",
            file="srt/managers/scheduler.py",
            scope="Scheduler._create_generation_req",
            code='kwargs.setdefault("filler_seed", recv_req.filler_seed)',
        ),
        *_BEFORE_1,
    ),
)
