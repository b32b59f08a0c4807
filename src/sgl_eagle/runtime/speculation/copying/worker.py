"""`--drafter copy`: the EAGLE worker, with a drafter that has no model and makes no drafts."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.configs.draft_parallel import DraftParallelLayout
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.speculative.base_spec_worker import EagleDraftWorkerBase
from sglang.srt.speculative.eagle_info import EagleDraftInput
from torch import Tensor

from sgl_eagle.runtime.speculation.copying.chain import chain_verify_input
from sgl_eagle.runtime.speculation.worker import EagleWorker


class _NoDrafter(EagleDraftWorkerBase):
    """Holds what SGLang's worker reads and sets on its drafter as it switches depth."""

    kv_only = False
    draft_attn_backend = draft_extend_attn_backend = None
    cuda_graph_runner = cuda_graph_runner_for_draft_extend = None

    def __init__(self, _arguments: Any, _gpu: int, _port: int, target_worker: Any) -> None:
        super().__init__()
        self._target = target_worker
        self.speculative_num_steps = get_spec().speculative_num_steps
        self.speculative_num_draft_tokens = get_spec().speculative_num_draft_tokens
        self.parallel_layout = DraftParallelLayout(
            tp_group=None, attn_tp_size=get_parallel().attn_tp_size
        )
        self.draft_runner = SimpleNamespace(attn_backend=None, draft_attn_backend=None)

    @property
    def draft_runners(self) -> list[Any]:
        return []

    def _nothing_to_do(self) -> None:
        pass

    init_attention_backends = init_attention_backend = draft_extend = _nothing_to_do
    init_cuda_graphs = _capture_cuda_graphs = _rebuild_topk1_chain_buffers = _nothing_to_do

    def alloc_memory_pool(self, req_to_token_pool: Any, **_: Any) -> None:
        self._no_drafts = torch.zeros_like(req_to_token_pool.req_to_token[:, :1], dtype=torch.int64)

    def draft(self, batch: Any) -> Any:
        """Filler, for a server that can neither copy nor switch to depth 0."""
        filler = self._no_drafts[: len(batch.reqs)].expand(-1, self.speculative_num_steps)
        return chain_verify_input(self._target, batch, filler)

    def _next_input(self, tokens: Tensor) -> EagleDraftInput:
        """The scheduler slices and joins the first drafts with the tokens, so they must exist."""
        unread = self._no_drafts[: len(tokens)]
        return EagleDraftInput(topk_p=unread, topk_index=unread, bonus_tokens=tokens)

    def _draft_extend_for_prefill(
        self, _batch: Any, _states: None, tokens: Tensor, *_: Any, **__: Any
    ) -> EagleDraftInput:
        return self._next_input(tokens)

    def _draft_extend_for_decode(self, _batch: Any, result: Any, **_: Any) -> None:
        result.next_draft_input = self._next_input(result.next_draft_input.bonus_tokens)


class CopyWorker(EagleWorker):
    draft_worker_class = _NoDrafter
    has_drafter = False

    @property
    def last_shared_read_runner(self) -> Any:
        return self.target_worker.model_runner

    @property
    def draft_parallel_layout(self) -> None:
        return None
