"""What each kernel replaces: SGLang's calls, FlashInfer's, and plain torch.

Each takes a kernel's example arguments and returns the call to time. They do the same job with
their own random numbers, so their tokens are not ours. The torch ones are written for speed.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from sgl_eagle.kernels.copy_drafts import MAX_MATCH
from sgl_eagle.kernels.verify_attention import count_multiprocessors

Thunk = Callable[[], Any]


def _per_row(logits: Tensor, setting: Tensor) -> Tensor:
    repeats = len(logits) // len(setting)
    return setting if repeats == 1 else setting.repeat_interleave(repeats)


def _sglang_sample(logits: Tensor, temperatures: Tensor, ks: Tensor, ps: Tensor, *_: Any) -> Thunk:
    """`Sampler.forward` for unseeded requests."""
    from sglang.kernels.ops.sampling import softmax
    from sglang.srt.layers.sampler import top_k_top_p_sampling_from_probs as draw

    return lambda: draw(softmax(logits, temperatures[:, None]), ks, ps, filter_apply_order="joint")


def _flashinfer_sample(logits: Tensor, temperatures: Tensor, _: Any, ps: Tensor, *__: Any) -> Thunk:
    from flashinfer.sampling import softmax, top_p_sampling_from_probs

    temperatures, ps = _per_row(logits, temperatures), _per_row(logits, ps)
    return lambda: top_p_sampling_from_probs(softmax(logits, temperatures), ps)


def _torch_sample(logits: Tensor, temperatures: Tensor, _: Any, ps: Tensor, *__: Any) -> Thunk:
    temperatures, ps = _per_row(logits, temperatures)[:, None], _per_row(logits, ps)[:, None]

    def call() -> Tensor:
        probs, ids = (logits / temperatures).softmax(1).sort(descending=True)
        probs.masked_fill_(probs.cumsum(1) - probs >= ps, 0)
        return ids.gather(1, torch.multinomial(probs, 1))[:, 0]

    return call


def _sglang_verify(draw: tuple, tree: tuple) -> Thunk:
    """The sampling branch of `_tree_accept`, on one rank, with top-p alone."""
    from sglang.kernels.ops.sampling import softmax
    from sglang.kernels.ops.sampling.renorm import top_p_renorm_prob
    from sglang.kernels.ops.speculative import multi_cta_verify_sampling, verify_sampling

    logits, temperatures, _, top_ps = draw[:4]
    drafts, rows, children, siblings, depth = tree
    batch, width = drafts.shape

    def call() -> Tensor:
        tokens = drafts.new_zeros(batch * width, dtype=torch.int32)
        paths, counts = tokens.new_full((batch, depth), -1), tokens.new_empty(batch)
        probs = softmax(logits, temperatures[:, None], rows_per_request=width)
        probs = top_p_renorm_prob(probs, _per_row(logits, top_ps)).reshape(batch, width, -1)
        split = multi_cta_verify_sampling.applies(probs)
        module = multi_cta_verify_sampling if split else verify_sampling
        module.tree_speculative_sampling_target_only(
            predicts=tokens,
            accept_index=paths,
            accept_token_num=counts,
            candidates=drafts,
            retrive_index=rows,
            retrive_next_token=children,
            retrive_next_sibling=siblings,
            uniform_samples=torch.rand(batch, width, device=logits.device),
            uniform_samples_for_final_sampling=torch.rand(batch, device=logits.device),
            target_probs=probs,
            draft_probs=torch.zeros_like(probs),
            threshold_single=1.0,
            threshold_acc=1.0,
            deterministic=True,
        )
        return counts + 1

    return call


def _then_compare(prepare: Callable[..., Thunk]) -> Callable[..., Thunk]:
    """A chain's verify from a sampler: draw at every node, and count the drafts that match."""

    def verify(draw: tuple, tree: tuple) -> Thunk:
        sample, drafts = prepare(*draw), tree[0]
        return lambda: (sample().view_as(drafts)[:, :-1] == drafts[:, 1:]).cumprod(1).sum(1) + 1

    return verify


def _sglang_pick(logits: Tensor, positions: Tensor, token_map: Tensor | None, *_: Any) -> Thunk:
    """A chain's step in `draft_forward`. It adds no noise, so it does less than ours."""
    from sglang.kernels.ops.speculative.topk1 import draft_topk1_postprocess

    return lambda: _mapped(draft_topk1_postprocess(logits, positions)[1], token_map)


def _torch_pick(logits: Tensor, positions: Tensor, token_map: Tensor | None, *_: Any) -> Thunk:
    return lambda: (_mapped(logits.argmax(1), token_map), positions.add_(1))


def _mapped(tokens: Tensor, token_map: Tensor | None) -> Tensor:
    return tokens if token_map is None else token_map[tokens]


def _norm_then_concat(
    norm: Callable[..., Tensor], ids: Tensor, eps: float, *parts: Tensor
) -> Thunk:
    table, table_weight, state, state_weight = parts
    return lambda: torch.cat(
        [norm(torch.embedding(table, ids), table_weight, eps), norm(state, state_weight, eps)], 1
    )


def _flashinfer_norms(*arguments: Any) -> Thunk:
    from flashinfer.norm import rmsnorm

    return _norm_then_concat(rmsnorm, *arguments)


def _torch_norms(*arguments: Any) -> Thunk:
    return _norm_then_concat(lambda x, w, eps: torch.rms_norm(x, w.shape, w, eps), *arguments)


def _sglang_store(*arguments: Tensor) -> Thunk:
    """`RotaryEmbedding.forward_cuda`, with a query of one head, and the pool's store."""
    from sglang.kernels.ops.attention.rope import apply_rope_with_cos_sin_cache_inplace as rotate
    from sglang.kernels.ops.kvcache.kvcache import store_cache

    k, slots, positions, table = arguments[0], *arguments[4:]
    query, rows = torch.zeros_like(k[:, :1]), [each.flatten(1) for each in arguments[:4]]
    return lambda: (rotate(query, k, table, positions, is_neox=True), store_cache(*rows, slots))


def _torch_store(*arguments: Tensor) -> Thunk:
    k, v, k_cache, v_cache, slots, positions, table = arguments

    def call() -> tuple[Tensor, Tensor]:
        (cos, sin), (low, high) = table[positions, None].chunk(2, 2), k.chunk(2, 2)
        k_cache[slots] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2).to(k.dtype)
        v_cache[slots] = v
        return k_cache, v_cache

    return call


def _sglang_extend(q: Tensor, k: Tensor, out: Tensor, cache: Tensor, *rest: Any) -> Thunk:
    """The Triton backend's verify of an MLA model, less its tree mask, which a chain can skip."""
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    qo_indptr, kv_indptr, kv_indices, rows, scale, *scales = rest
    v, v_cache = k[..., : out.shape[2]].contiguous(), cache[..., : out.shape[2]]
    arguments = (q, k, v, out, cache, v_cache, qo_indptr, kv_indptr, kv_indices, None, True, None)
    return lambda: (extend_attention_fwd(*arguments, rows, *(scales or (1.0, 1.0)), scale), out)[1]


def _sglang_decode(q: Tensor, _: Tensor, out: Tensor, cache: Tensor, *rest: Any) -> Thunk:
    """The Triton backend's plain step, split as it splits MLA. It has one row, so it does less."""
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd as decode
    from sglang.kernels.ops.attention.metadata import get_num_kv_splits_triton

    qo_indptr, kv_indptr, kv_indices, _, scale = rest
    q, out, lengths = q[qo_indptr[:-1]], out[qo_indptr[:-1]], kv_indptr.diff()
    (batch, heads, latent_dim), cores = out.shape, count_multiprocessors(q.device)
    most, splits = triton.next_power_of_2(cores), torch.empty_like(lengths)
    get_num_kv_splits_triton[(1,)](
        splits, lengths, batch, 1, heads, 1, most, cores, max(triton.next_power_of_2(batch), 256)
    )
    partials = q.new_empty((batch, heads, most, latent_dim), dtype=torch.float32)
    arguments = (q, cache, cache[..., :latent_dim], out, kv_indptr, kv_indices)
    scratch = (partials, partials.new_empty(partials.shape[:3]), splits, most)
    options = {"has_mla": True, "use_pdl": q.is_cuda and torch.cuda.get_device_capability()[0] >= 9}
    return lambda: (decode(*arguments, *scratch, scale, 1.0, 1.0, **options), out)[1]


def _torch_attention(q: Tensor, k: Tensor, out: Tensor, cache: Tensor, *rest: Any) -> Thunk:
    """For requests of one length, with all heads as the queries of a single one."""
    qo_indptr, _, kv_indices, rows, scale = rest
    batch, (_, heads, dim) = len(qo_indptr) - 1, q.shape
    context = len(kv_indices) // batch
    visible = q.new_ones((rows, context + rows), dtype=torch.bool).tril(context)
    visible = visible.repeat_interleave(heads, 0)

    def call() -> Tensor:
        cached = cache[kv_indices].to(q.dtype).view(batch, context, dim)
        keys = torch.cat([cached, k.view(batch, rows, dim)], 1)
        scores = (q.view(batch, -1, dim) @ keys.mT * scale).where(visible, -torch.inf)
        return (scores.softmax(2) @ keys[..., : out.shape[2]]).view_as(out)

    return call


def _torch_copy(table: Tensor, _: Tensor, lengths: Tensor, chains: Tensor, *rest: Tensor) -> Thunk:
    """For requests of one length, in row order. It only finds the copy, so it does less."""
    length, depth = int(lengths[0]), rest[1].shape[1]
    ends, ahead = (torch.arange(count, device=table.device) for count in (length, depth + 1))
    edge = table.new_full((len(table), MAX_MATCH - 1), torch.iinfo(table.dtype).min)

    def call() -> Tensor:
        tokens = torch.cat([edge, table[:, :length], chains[:, :1].int()], 1)
        windows = tokens.unfold(1, MAX_MATCH, 1)
        equal = (windows[:, :-1] == windows[:, -1:]).flip(2)
        end = (equal.cumprod(2, dtype=torch.uint8).sum(2) * length + ends).argmax(1, keepdim=True)
        return tokens.gather(1, MAX_MATCH + end + ahead % (length - end))

    return call


# By kernel, then by path, whose name starts with the package that it needs. Torch is last: it is
# timed only if no other ran.
STOCK: dict[str, dict[str, Callable[..., Thunk]]] = {
    "sample": {"sglang": _sglang_sample, "flashinfer": _flashinfer_sample, "torch": _torch_sample},
    "verify": {
        "sglang": _sglang_verify,
        "flashinfer": _then_compare(_flashinfer_sample),
        "torch": _then_compare(_torch_sample),
    },
    "draft_pick": {"sglang": _sglang_pick, "torch": _torch_pick},
    "norm_concat": {"flashinfer": _flashinfer_norms, "torch": _torch_norms},
    "rope_store": {"sglang": _sglang_store, "torch": _torch_store},
    "verify_attention": {
        "sglang": _sglang_extend,
        "sglang-decode": _sglang_decode,
        "torch": _torch_attention,
    },
    "copy_drafts": {"torch": _torch_copy},
}
