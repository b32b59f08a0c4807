"""The target's part of an undrafted round: SGLang's plain decode step, with hidden states kept.

Under overlap the host learns a round's length a step late, and backends such as FlashInfer make it
wait for that. But a prefill or an undrafted round adds exactly one token. So after one, a request
carries its length in `known_seq_len`, and nothing is waited for.
"""

from typing import Any

import torch
from sglang.kernels.ops.speculative.cache_locs import assign_extend_cache_locs_uniform_func
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.eagle_info import EagleDraftInput

from sgl_eagle.runtime.adapter import BEFORE_1
from sgl_eagle.runtime.speculation.settings import uses_our_worker


def unsupported_reason(runner: Any) -> str | None:
    """Why this target's undrafted round must be a one-token verify, if it must.

    SGLang's scheduler prepares these models' decode steps only when it does not speculate.
    """
    config = runner.model_config
    if BEFORE_1:
        return "SGLang is older than 1.0"
    if mambaish_config(config) is not None:
        return "the model has recurrent layers"
    if config.is_encoder_decoder or runner.ngram_embedding_manager.enabled:
        return "the model has an encoder or n-gram embeddings"
    if "V4" in (pool := type(runner.token_to_kv_pool).__name__):
        return f"its cache is a {pool}"
    return None


def _hidden_mode(runner: Any) -> CaptureHiddenMode:
    has_drafter = runner.spec_algorithm.has_draft_model()
    return CaptureHiddenMode.FULL if has_drafter else CaptureHiddenMode.NULL


def capture_as_decode(graph_runner: Any) -> None:
    """Make the target's CUDA graph runner for depth 0 capture a decode step, not a verify."""
    is_ours = graph_runner.speculative_num_steps == 0 and uses_our_worker(get_spec())
    if is_ours and unsupported_reason(graph_runner.model_runner) is None:
        graph_runner.capture_forward_mode = ForwardMode.DECODE
        graph_runner.capture_hidden_mode = _hidden_mode(graph_runner.model_runner)


def fill_known_lengths(batch: Any) -> bool:
    """Give a decode batch its lengths on the host, if all are known without the device."""
    lengths = [request.known_seq_len for request in batch.reqs]
    if not batch.forward_mode.is_decode() or None in lengths:
        return False
    batch.seq_lens_cpu, batch.seq_lens_sum = torch.tensor(lengths, device="cpu"), sum(lengths)
    return True


def ensure_host_lengths(batch: Any) -> None:
    """Fill `seq_lens_cpu`. That takes a device sync only just after a drafted round."""
    if batch.seq_lens_cpu is None and not fill_known_lengths(batch):
        batch.seq_lens_cpu = batch.seq_lens.cpu()


def decode(target: Any, batch: Any) -> Any:
    """Run the target's decode step. The result, and `batch`, are as after a one-token verify."""
    before, lengths, size = batch.seq_lens, batch.seq_lens_cpu, len(batch.reqs)
    batch.seq_lens = before + 1
    batch.seq_lens_cpu, batch.seq_lens_sum = lengths + 1, None
    batch.out_cache_loc = assign_extend_cache_locs_uniform_func(
        batch.req_pool_indices, batch.req_to_token_pool.req_to_token, before, size, 1, batch.device
    )
    batch.input_ids, batch.spec_info = batch.spec_info.bonus_tokens.long(), None

    hidden_mode = _hidden_mode(target.model_runner)
    result = target.forward_batch_generation(batch, capture_hidden_mode=hidden_mode)

    result.new_seq_lens, batch.seq_lens = batch.seq_lens, before
    batch.seq_lens_cpu, batch.seq_lens_sum = lengths, None
    result.next_token_ids = tokens = result.next_token_ids.int()
    result.next_draft_input = EagleDraftInput(bonus_tokens=tokens)
    result.speculative_num_draft_tokens, result.accept_lens = 1, torch.ones_like(tokens)
    if (logprobs := result.logits_output.next_token_logprobs) is not None:
        result.logits_output.next_token_logprobs = logprobs[:, None]
    return result
