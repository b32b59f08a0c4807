"""Attention over a paged KV cache on torch's SDPA, for long prefills and for half precision.

An `AttentionPlan` is made once per forward pass and serves every layer. It pads requests of similar
length into groups, one SDPA call each.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sgl_eagle.runtime.cpu.kernels.attention import Visibility

# A group's gathered K and V should stay in the CPU's cache, and its mask should stay small.
GROUP_KEYS = 2048
GROUP_SCORES = 1 << 16
# Up to this many queries a request, heads that share a KV head are folded into one.
FOLDED_QUERIES = 16


def _split(key_lens: Sequence[int], query_lens: Sequence[int]) -> Iterator[list[int]]:
    """Requests in order of length, cut wherever padding one more would pass a limit."""
    group: list[int] = []
    queries = 0
    for request in sorted(range(len(key_lens)), key=key_lens.__getitem__):
        keys = (len(group) + 1) * key_lens[request]
        queries = max(queries, query_lens[request])
        if group and (keys > GROUP_KEYS or keys * queries > GROUP_SCORES):
            yield sorted(group)
            group, queries = [], query_lens[request]
        group.append(request)
    if group:
        yield sorted(group)


class _Group:
    """Requests padded to the same number of queries and keys."""

    def __init__(self, slots: Tensor, visible: Tensor) -> None:
        self.slots = slots.flatten()  # [requests * keys]
        self.visible = visible  # [requests, queries, keys]
        self._masks: dict[tuple[int | None, int], Tensor | None] = {}

    def _mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor | None:
        if (window, repeats) not in self._masks:
            visible = self.visible
            if window is not None:
                distance = visible.sum(-1, keepdim=True) - visible.cumsum(-1)
                visible = visible & (distance <= window)
            bias = torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]
            if bias.shape[2] > 1:
                bias = bias.repeat_interleave(repeats, 2)
            self._masks[window, repeats] = None if visible.all() else bias
        return self._masks[window, repeats]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        requests, queries, keys = self.visible.shape
        _, heads, dim = q.shape

        def gather(cache: Tensor) -> Tensor:
            rows = cache.index_select(0, self.slots).to(q.dtype)
            return rows.view(requests, keys, *cache.shape[1:]).transpose(1, 2)

        k, v = (gather(k),) * 2 if v is k else (gather(k), gather(v))
        # Heads that share a KV head act as more queries of it, so its K and V are read once.
        fold = heads // k.shape[1] if queries <= FOLDED_QUERIES else 1
        q = q.reshape(requests, queries, -1, fold, dim).transpose(1, 2).flatten(2, 3)
        mask = self._mask(window, fold, q.dtype)
        out = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        out = out.unflatten(2, (queries, fold)).transpose(1, 2)
        return out.reshape(requests * queries, heads, -1)


class AttentionPlan:
    def __init__(self, visibility: Visibility) -> None:
        req_to_token, requests, prefix_lens, query_lens, tree_mask = visibility
        # These are a few small operations, which cost far less in NumPy.
        table, owners = req_to_token.numpy(), requests.numpy()
        prefixes, queries = prefix_lens.numpy(), query_lens.numpy()
        keys = prefixes + (queries if tree_mask is None else tree_mask.shape[-1])
        first_rows = queries.cumsum() - queries
        self._groups: list[tuple[_Group, Tensor]] = []
        for ids in _split(keys.tolist(), queries.tolist()):
            key = np.arange(keys[ids].max())
            # Padding repeats a request's last query and last key, so it reads nothing of others'.
            query = np.minimum(np.arange(queries[ids].max()), queries[ids, None] - 1)
            slots = table[owners[ids, None], np.minimum(key, keys[ids, None] - 1)]
            past_prefix = (key - prefixes[ids, None])[:, None]  # [requests, 1, keys]
            if tree_mask is None:
                visible = past_prefix <= query[:, :, None]
            else:
                edges = ((0, 0), (0, 0), (1, 1))
                edged = np.pad(tree_mask.numpy()[ids], edges, constant_values=(True, False))
                column = (past_prefix + 1).clip(0, tree_mask.shape[-1] + 1)
                visible = np.take_along_axis(edged, column, 2)
            rows = torch.from_numpy((first_rows[ids, None] + query).ravel())
            self._groups.append((_Group(torch.from_numpy(slots), torch.from_numpy(visible)), rows))
        self._in_order = len(self._groups) == 1 and len(self._groups[0][1]) == queries.sum()

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        """q is [rows, heads, dim]; k and v are whole caches, [slots, kv_heads, dim].

        With a `window`, a query sees itself and that many keys before it.
        """
        if self._in_order:
            return self._groups[0][0].attend(q, k, v, scale, window)
        out = q.new_empty(*q.shape[:2], v.shape[-1])
        for group, rows in self._groups:
            out.index_copy_(0, rows, group.attend(q.index_select(0, rows), k, v, scale, window))
        return out
