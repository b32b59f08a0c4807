"""SGLang's attention backend interface over `paged_attention`, with draft and verify modes."""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from torch import Tensor

from sgl_eagle.cpu.paged_attention import Plan


class CpuAttention(TorchNativeAttnBackend):
    """Causal self-attention is batched here. Encoder and cross attention keep SGLang's loop."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self._latent = runner.use_mla_backend

    def plan(
        self, batch: ForwardBatch, prefix_lens: Tensor, query_lens: Tensor, tail: Tensor | None
    ) -> None:
        table = self.req_to_token_pool.req_to_token
        self._plan = Plan(table, batch.req_pool_indices, prefix_lens, query_lens, tail)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        batch, mode, tail = forward_batch, forward_batch.forward_mode, None
        if mode.is_idle() or getattr(batch.spec_info, "kv_only", False):
            return
        if mode.is_decode():
            prefix_lens, query_lens = batch.seq_lens - 1, torch.ones_like(batch.seq_lens)
        elif mode.is_target_verify():
            width = batch.spec_info.draft_token_num
            prefix_lens, query_lens = batch.seq_lens, torch.full_like(batch.seq_lens, width)
            if batch.spec_info.tree_topk != 1:
                tail = batch.spec_info.custom_mask.view(-1, width, width)
        else:
            prefix_lens, query_lens = batch.extend_prefix_lens, batch.extend_seq_lens
        self.plan(batch, prefix_lens, query_lens, tail)

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        **extras: Any,
    ) -> Tensor:
        unsupported = [name for name, value in extras.items() if value is not None]
        if layer.logit_cap:
            unsupported.append("logit_cap")
        if unsupported:
            raise NotImplementedError(
                f"This model's attention uses {', '.join(unsupported)}, which the CPU backend "
                "lacks. Serve it on a GPU."
            )
        if (
            layer.is_cross_attention
            or layer.attn_type != AttentionType.DECODER
            or forward_batch.forward_mode.is_idle()
        ):
            return super().forward(q, k, v, layer, forward_batch, save_kv_cache)

        pool = self.token_to_kv_pool
        if save_kv_cache and k is not None:
            pool.set_kv_buffer(layer, KVWriteLoc(forward_batch.out_cache_loc), k, v)
        keys = pool.get_key_buffer(layer.layer_id)
        # MLA's values are the leading columns of its keys. Attending to whole keys and cutting
        # the result saves a gather and keeps SDPA on its fused path.
        values = keys if self._latent else pool.get_value_buffer(layer.layer_id)
        window = layer.sliding_window_size
        out = self._plan.attend(
            q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            keys,
            values,
            layer.scaling,
            window if window is not None and window >= 0 else None,
        )
        return out[..., : layer.v_head_dim].flatten(1)


class CpuDraftAttention:
    """One backend for each draft step that runs the drafter: all but the last."""

    def __init__(self, runner: ModelRunner, topk: int, steps: int) -> None:
        self.topk = topk
        self.steps = steps
        self.attn_backends = [CpuAttention(runner) for _ in range(steps - 1)]

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        # The slots after a request's prefix are laid out [branch, step]. Each branch has one query.
        seq_lens = forward_batch.seq_lens
        query_lens = torch.full_like(seq_lens, self.topk)
        slot = torch.arange(self.topk * self.steps)
        own_branch = slot // self.steps == torch.arange(self.topk)[:, None]
        for step, backend in enumerate(self.attn_backends):
            if self.topk == 1:
                backend.plan(forward_batch, seq_lens + step, query_lens, None)
            else:
                tail = (own_branch & (slot % self.steps <= step)).expand(len(seq_lens), -1, -1)
                backend.plan(forward_batch, seq_lens, query_lens, tail)


def draft_steps_backend(factory: Any) -> tuple[str, CpuDraftAttention]:
    """An entry of the table in SGLang's `DraftBackendFactory`, as is the next function."""
    runner, steps = factory.draft_model_runner, factory.speculative_num_steps
    return "torch_native", CpuDraftAttention(runner, factory.topk, steps)


def draft_extend_backend(factory: Any) -> tuple[str, CpuAttention]:
    return "torch_native", CpuAttention(factory.draft_model_runner)
