"""SGLang's verify input for drafts that its drafter did not make."""

from functools import cache
from typing import Any

import torch
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from sglang.srt.speculative.eagle_worker_common import build_eagle_verify_input
from torch import Tensor


@cache
def _topology(rows: int, depth: int, device: str) -> tuple[Tensor, Tensor]:
    """A chain as SGLang describes a tree. One of a single draft lists no parents."""
    nodes = torch.arange(depth, device=device).repeat(rows, 1)
    return (nodes - 1)[:, : depth if depth > 1 else 0], nodes


def chain_verify_input(target: Any, batch: Any, drafts: Tensor) -> Any:
    """`drafts` is [batch, depth], and the target's worker must be at that depth."""
    (requests, depth), slots = drafts.shape, len(batch.req_to_token_pool.req_to_token)
    parents, nodes = _topology(slots, depth, batch.device)
    return build_eagle_verify_input(
        batch,
        batch.spec_info,
        parents[:requests],
        nodes[:requests],
        drafts.contiguous(),
        None,
        target_worker=target,
        topk=1,
        num_steps=depth,
        num_draft_tokens=depth + 1,
        tree_mask_mode=default_tree_mask_mode(),
        device=batch.device,
    )
