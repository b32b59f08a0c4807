"""One draw per position, in plain decoding and in verify alike.

A token is a function of the logits, the request's seed and the token's index in the sequence.
A draft is accepted when it equals that token, so speculation cannot change an output.
"""

from typing import Any

import numpy as np
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import Sampler
from sglang.srt.runtime_context import get_device, get_parallel, get_spec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.speculative.eagle_info import EagleVerifyInput
from sglang.srt.speculative.spec_utils import SIMULATE_ACC_LEN
from torch import Tensor

from sgl_eagle.kernels.accept import accept
from sgl_eagle.kernels.sample import sample, sample_reference
from sgl_eagle.runtime import adapter
from sgl_eagle.runtime.speculation.kernels import uses_triton
from sgl_eagle.runtime.speculation.settings import uses_our_worker


def draws_exactly() -> bool:
    """Whether this server's tokens come from `_draw`."""
    spec = get_spec()
    if spec.speculative_algorithm is not None:
        return uses_our_worker(spec) and not spec.speculative_use_rejection_sampling
    # SGLang's own seeded sampler has no CPU kernel.
    return spec.eagle_worker == "sgl-eagle" or get_device().device == "cpu"


def batch_needs_seeds(top_ks: np.ndarray) -> bool:
    """Whether a batch draws by seed even if no request gave one. Each then has a fresh seed.

    A speculating server and a CPU always do. Plain decoding on a GPU keeps FlashInfer's sampler
    until a request brings a seed.
    """
    always = get_spec().speculative_algorithm is not None or get_device().device == "cpu"
    return always and draws_exactly() and bool((top_ks > 1).any())


def _draws_batch(info: SamplingBatchInfo) -> bool:
    return not adapter.all_greedy(info) and adapter.seeds(info) is not None and draws_exactly()


def _draw(logits: Tensor, info: SamplingBatchInfo, input_positions: Tensor) -> Tensor:
    """The token after each row's input. A request may have several consecutive rows."""
    return (sample if uses_triton() else sample_reference)(
        logits,
        info.temperatures.view(-1),
        info.top_ks,
        info.top_ps,
        info.min_ps,
        adapter.seeds(info),
        input_positions[: len(logits)].long(),
        offset=1,
    )


def draw_verify_tokens(
    verify: EagleVerifyInput,
    output: LogitsProcessorOutput,
    logits: Tensor,
    vocab_shard: object | None,
    info: SamplingBatchInfo,
) -> Tensor | None:
    """The target's token at every node of the draft tree, or None to leave the batch to SGLang."""
    if not _draws_batch(info):
        return None
    if vocab_shard is not None:
        logits = output.gather_vocab_shard()
    tokens = _draw(logits, info, verify.positions)
    # Ranks that accepted different lengths would deadlock, so rank 0's draw holds for all.
    parallel = get_parallel()
    group = parallel.attn_tp_group if is_dp_attention_enabled() else parallel.tp_group
    if group.world_size > 1:
        group.broadcast(tokens, src=0)
    return tokens


def accept_drafts(
    verify: EagleVerifyInput, drafts: Tensor, tokens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor] | None:
    """What `_tree_accept` returns, in one launch, or None to leave the walk to SGLang.

    `tokens` is the result of `draw_verify_tokens`. Only SGLang's code simulates acceptance.
    """
    if tokens is None or SIMULATE_ACC_LEN > 0 or not uses_triton():
        return None
    tree = (drafts, verify.retrieve_index, verify.retrieve_next_token, verify.retrieve_next_sibling)
    return accept(tokens, *(table.contiguous() for table in tree), verify.max_tree_depth)


class ExactSampler(Sampler):
    """Samples in prefill and plain decoding. SGLang still computes logprobs and sampling masks."""

    _drawn: Tensor | None = None

    def forward(
        self,
        logits_output: LogitsProcessorOutput,
        sampling_info: SamplingBatchInfo,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int]],
        positions: Tensor,
        **extras: Any,
    ) -> Tensor:
        self._drawn = None
        if _draws_batch(sampling_info):
            logits = logits_output.next_token_logits
            sampling_info = adapter.finish_logits(self, logits, sampling_info)
            # The tokens are drawn first, because SGLang overwrites the logits with probabilities.
            self._drawn = _draw(logits, sampling_info, positions).int()
            if not return_logprob and sampling_info.sampling_mask_batch_indices is None:
                self._sync_token_ids_across_tp(self._drawn, sampling_info)
                return self._drawn
        return super().forward(
            logits_output,
            sampling_info,
            return_logprob,
            top_logprobs_nums,
            token_ids_logprobs,
            positions,
            **extras,
        )

    def _sample_from_probs(
        self, probs: Tensor, info: SamplingBatchInfo, *rest: Any
    ) -> tuple[Tensor, Any]:
        if self._drawn is None:
            return super()._sample_from_probs(probs, info, *rest)
        if info.sampling_mask_batch_indices is None:
            return self._drawn, None
        # SGLang builds the sampling mask while it samples. Keep the mask and drop its token.
        _, support = super()._sample_from_probs(probs, adapter.without_seeds(info), *rest)
        return self._drawn, support._replace(selected_weight=None)

    def _sample_from_logprobs(self, *args: Any) -> Tensor:
        return super()._sample_from_logprobs(*args) if self._drawn is None else self._drawn
