"""The kernels between the GEMMs against torch, on strided rows and any number of threads."""

import random

import pytest
import torch
from torch.nn import functional

from sgl_eagle.runtime.cpu.kernels import rowwise


@pytest.fixture(params=range(12))
def shape(request):
    rng, threads = random.Random(request.param), torch.get_num_threads()
    torch.manual_seed(request.param)
    torch.set_num_threads(rng.choice([1, 2, 5]))
    yield rng.choice([0, 1, 3, 70]), rng.choice([2, 14, 64, 130])
    torch.set_num_threads(threads)


def strided(rows, width):
    return torch.randn(rows, width + 3)[:, 1 : width + 1]


def test_rms_norm(shape):
    x, residual, weight = strided(*shape), torch.randn(shape), torch.randn(shape[1])
    expected = [torch.rms_norm(each, shape[1:], weight, 0.01) for each in (x, x + residual)]
    torch.testing.assert_close(rowwise.rms_norm(x, weight, 0.01), expected[0])
    found = rowwise.add_rms_norm(x, residual, weight, 0.01)
    torch.testing.assert_close(found, (expected[1], x + residual))


@pytest.mark.parametrize("scale", [1, 100])
def test_silu_and_mul(shape, scale):
    x = strided(*shape).mul_(scale)
    gate, up = x.chunk(2, 1)
    torch.testing.assert_close(rowwise.silu_and_mul(x), functional.silu(gate) * up)


def test_rope_rotates_pairs_of_columns_in_place(shape):
    rows, size = shape
    qkv, angles = torch.randn(rows, 5 * size), 9 * torch.rand(50, size // 2)
    positions, expected = torch.randint(50, (rows,), dtype=torch.int32), qkv.clone()
    heads = expected.unflatten(1, (5, 2, -1))[:, :4]
    rotated = torch.complex(*heads.unbind(2)) * torch.exp(1j * angles[positions, None])
    heads.copy_(torch.stack([rotated.real, rotated.imag], 2))
    q, k, _ = qkv.split([3 * size, size, size], 1)
    rowwise.rope_(q, k, positions, torch.cat([angles.cos(), angles.sin()], 1))
    torch.testing.assert_close(qkv, expected)


def test_store_kv_writes_only_its_slots(shape):
    rows, width = shape
    caches, new = [torch.randn(90, width), torch.randn(90, 6)], [strided(*shape), strided(rows, 6)]
    slots = torch.randperm(90)[:rows]
    expected = [cache.index_copy(0, slots, x) for cache, x in zip(caches, new, strict=True)]
    rowwise.store_kv_(*caches, slots, *new)
    torch.testing.assert_close(caches, expected, atol=0, rtol=0)
