"""The kernel and the SDPA path against one softmax per query, on random batches."""

import random

import pytest
import torch

from sgl_eagle.runtime.cpu import paged_attention
from sgl_eagle.runtime.cpu.kernels.attention import Visibility, attend
from sgl_eagle.runtime.cpu.paged_attention import AttentionPlan


def naive(q, keys, values):
    heads = q.shape[0] // keys.shape[1]
    keys, values = keys.repeat_interleave(heads, 1), values.repeat_interleave(heads, 1)
    weights = (0.3 * torch.einsum("hd,khd->hk", q, keys)).softmax(-1)
    return torch.einsum("hk,khd->hd", weights, values)


@pytest.mark.parametrize("seed", range(60))
def test_equals_a_softmax_per_query(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(paged_attention, "GROUP_KEYS", rng.choice([30, 2048]))
    mode = ["decode", "prefill", "tree"][seed % 3]
    window, latent = rng.choice([None, 0, 5]), rng.random() < 0.3
    batch, kv_heads, dim = rng.randint(1, 9), rng.choice([1, 2, 4]), rng.choice([8, 24, 64])
    prefixes = [rng.choice([0, 1, rng.randint(0, 30)]) for _ in range(batch)]
    queries = [{"decode": 1, "prefill": rng.randint(1, 9), "tree": 3}[mode] for _ in range(batch)]
    tail = (torch.rand(batch, 3, 6) < 0.4) | torch.eye(3, 6).bool() if mode == "tree" else None
    table = torch.randperm(400).view(10, 40).int()
    requests = torch.randperm(10)[:batch]

    # A slot that no request has written holds NaN, which even a weight of zero would spread.
    k, v = torch.full((2, 400, kv_heads, dim), torch.nan)
    seen = []
    for n, (prefix, count) in enumerate(zip(prefixes, queries, strict=True)):
        slots = table[requests[n], : prefix + (count if tail is None else 6)].long()
        k[slots], v[slots] = torch.randn(2, len(slots), kv_heads, dim)
        for query in range(count):
            new = slots[prefix:][: query + 1] if tail is None else slots[prefix:][tail[n, query]]
            visible = torch.cat([slots[:prefix], new])
            seen.append(visible if window is None else visible[-window - 1 :])
    v = k if latent else v
    q = torch.randn(len(seen), 4, dim)

    visibility = Visibility(table, requests, torch.tensor(prefixes), torch.tensor(queries), tail)
    expected = torch.stack([naive(row, k[s], v[s]) for row, s in zip(q, seen, strict=True)])
    torch.testing.assert_close(AttentionPlan(visibility).attend(q, k, v, 0.3, window), expected)
    v_dim = 8 if latent else dim
    found = attend(visibility, q, k, v, v_dim, 0.3, window)
    torch.testing.assert_close(found, expected[..., :v_dim])


def test_the_kernel_gives_a_query_the_same_bits_in_a_decode_step_and_in_a_verify():
    torch.manual_seed(0)
    table, (k, v), q = (
        torch.randperm(99)[None].int(),
        torch.randn(2, 99, 3, 64),
        torch.randn(5, 9, 64),
    )

    def rows(first, count):
        seen = Visibility(table, *torch.tensor([[0], [70 + first], [count]]))
        return attend(seen, q[first : first + count], k, v, 64, 0.125, None)

    assert rows(0, 5).equal(torch.cat([rows(first, 1) for first in range(5)]))
