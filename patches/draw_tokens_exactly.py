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

PATCH = Patch(
    purpose="Sample with one draw per position, so that speculation changes no output",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        # With the target's tokens known, verify is a greedy walk of the tree: ours or SGLang's.
        InsertAfter(
            file="srt/speculative/eagle_utils.py",
            scope="_tree_accept",
            anchor="sharded_predict = None",
            code="""
                from sgl_eagle.speculation.sampling import accept_drafts, draw_verify_tokens

                sharded_predict = draw_verify_tokens(
                    verify_input, logits_output, next_token_logits, vocab_shard, sampling_info
                )
                if sharded_predict is not None:
                    greedy, vocab_shard = True, None
                    if SIMULATE_ACC_LEN <= 0 and (
                        accepted := accept_drafts(verify_input, candidates, sharded_predict)
                    ):
                        return accepted
            """,
        ),
        ReplaceStatement(
            file="srt/layers/sampler.py",
            scope="create_sampler",
            anchor="return Sampler()",
            code="""
                from sgl_eagle.speculation.sampling import ExactSampler

                return ExactSampler()
            """,
        ),
        InsertBefore(
            file="srt/sampling/sampling_params_pool.py",
            scope="_any_row_with_seed",
            anchor="if not (has_seed & (top_ks > 1)).any(): ...",
            code="""
                from sgl_eagle.speculation.sampling import batch_needs_seeds

                if batch_needs_seeds(top_ks):
                    return True
            """,
        ),
        # SGLang refuses min-p under speculation.
        Prepend(
            file="srt/managers/scheduler.py",
            scope="Scheduler._handle_generate_request",
            code="from sgl_eagle.speculation.sampling import draws_exactly",
        ),
        ReplaceExpression(
            file="srt/managers/scheduler.py",
            scope="Scheduler._handle_generate_request",
            anchor="req.sampling_params.min_p > 0",
            code="req.sampling_params.min_p > 0 and not draws_exactly()",
        ),
        # A session's turns are built without their fresh seed, and would all draw with seed 0.
        Prepend(
            file="srt/managers/scheduler.py",
            scope="Scheduler._create_generation_req",
            code='kwargs.setdefault("filler_seed", recv_req.filler_seed)',
        ),
    ),
)
