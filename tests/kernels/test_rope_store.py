"""The fused RoPE and paged store against torch."""

import pytest
import torch

from sgl_eagle.kernels.rope_store import KERNEL, rope_store_reference
from sgl_eagle.kernels.support.kernel import Shape

# The interpreter cuts off a bfloat16's last bit where a GPU rounds it.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
SLOTS = torch.tensor([9, 0, 3, 0, 1])
POSITIONS = torch.tensor([0, 5, 49, 0, 17])


def cos_sin(rotary_dim):
    angles = 7 * torch.rand(50, rotary_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def assert_agrees(run_probe, *arguments):
    (found, after), (expected, _) = run_probe("run_with_reference", "rope_store", arguments)
    torch.testing.assert_close(after[:2], arguments[:2], rtol=0, atol=0)
    slots = arguments[4]
    for cache, wanted, before in zip(found, expected, arguments[2:4], strict=True):
        rtol = TOLERANCES[cache.dtype]
        torch.testing.assert_close(cache.float(), wanted.float(), rtol=rtol, atol=rtol / 8)
        changed = (cache.float() != before.float()).flatten(1).any(1)
        assert changed.nonzero()[:, 0].tolist() == sorted(slots[slots > 0].tolist())


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5]), (True, [-2, 1, 3, 4, 5])]
)
def test_the_reference_on_a_quarter_turn_of_the_first_pair(interleaved, expected):
    k, v = torch.arange(1.0, 6).view(1, 1, 5), torch.tensor([[[1.0, -7.0]]])
    caches = (torch.zeros(3, 1, 5), torch.zeros(3, 1, 2))
    angles = torch.tensor([[1.0, 1, 0, 0], [0, 1, 1, 0]])
    where = (torch.tensor([2]), torch.tensor([1]))
    rope_store_reference(k, v, *caches, *where, angles, interleaved, None, torch.tensor([5.0, 10]))
    assert caches[0][2, 0].tolist() == expected
    assert caches[1][2, 0].tolist() == pytest.approx([1, -14])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "dim", "rotary_dim"), [(1, 2, 2), (3, 21, 10), (9, 128, 128)])
def test_odd_shapes(run_probe, heads, dim, rotary_dim, normed, interleaved):
    torch.manual_seed(dim)
    _, k, v = torch.randn(5, 3, heads, dim).unbind(1)
    caches = torch.randn(2, 11, heads, dim)
    rest = (cos_sin(rotary_dim), interleaved, torch.randn(dim) if normed else None, None, 0.1)
    assert_agrees(run_probe, k, v, *caches, SLOTS, POSITIONS, *rest)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_an_mla_cache(run_probe, dtype):
    torch.manual_seed(0)
    latent, k = torch.randn(5, 1, 576).to(dtype).split([512, 64], dim=2)
    latent_cache, k_cache = torch.randn(11, 1, 576).to(dtype).split([512, 64], dim=2)
    rest = (cos_sin(64), True, None, torch.randn(512).to(dtype), 1e-6)
    assert_agrees(run_probe, k, latent, k_cache, latent_cache, SLOTS.int(), POSITIONS, *rest)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache(run_probe, dtype):
    """The interpreter rounds to FP8 wrongly, so it gets only values that need no rounding."""
    k = torch.tensor([[[1.5, -0.25, 1e6 if torch.cuda.is_available() else 0.0]]])
    caches = torch.zeros(2, 2, 1, 3, dtype=dtype)
    arguments = (k, k, *caches, torch.tensor([1]), torch.tensor([0]), torch.tensor([[0.0, 1.0]]))
    last = min(k[0, 0, 2].item(), torch.finfo(dtype).max)
    for written, _ in run_probe("run_with_reference", "rope_store", arguments):
        found = [cache[1, 0].float().tolist() for cache in written]
        assert found == [[0.25, 1.5, last], [1.5, -0.25, last]]


@pytest.mark.parametrize("requests", [0, 3])
def test_the_example(run_probe, requests):
    arguments = KERNEL.example(Shape("odd", 1001, 333, 100, 3, 20), requests, torch.device("cpu"))
    assert_agrees(run_probe, *arguments)
    assert KERNEL.bytes_moved(*arguments) == requests * (2 * 120 * 2 + 8 + 8 + 20 * 4)


def test_a_cache_of_another_layout_is_refused():
    k, cache = torch.ones(5, 2, 4), torch.ones(11, 4, 2)
    with pytest.raises(AssertionError, match="k_cache"):
        KERNEL.launch(k, k, cache, cache, SLOTS, POSITIONS, cos_sin(4))
