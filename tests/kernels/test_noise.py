"""The noise is pinned, uniform and independent, and the same in torch and Triton."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from scipy import stats
from torch import Tensor

from sgl_eagle.kernels.support.noise import (
    gumbel_reference,
    noise_key_reference,
    splitmix_reference,
    uniform_reference,
)

DRAWS = [(0, 0), (42, 7), (-1, 131_071), (2**63 - 1, 2**40), (-(2**63), 1)]


def key_of(seed: int, position: int) -> Tensor:
    return noise_key_reference(torch.tensor(seed), torch.tensor(position))


def splitmix64(state: int, index: int) -> int:
    x = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def test_generator_is_splitmix64() -> None:
    outputs = splitmix_reference(torch.tensor(1234567), torch.arange(3)).tolist()
    known = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [x % 2**64 for x in outputs] == known


@pytest.mark.parametrize(("seed", "position"), DRAWS)
def test_uniform_follows_the_written_definition(seed: int, position: int) -> None:
    ids = [*range(100), 163_839]
    key = splitmix64(splitmix64(seed, 0), position)
    expected = torch.tensor([(splitmix64(key, i) >> 1 | 1) / 2**63 for i in ids])
    assert torch.equal(uniform_reference(key_of(seed, position), torch.tensor(ids)), expected)


@pytest.mark.parametrize(
    ("seed", "position", "token", "expected"),
    [
        (0, 0, 0, 1.901641),
        (0, 0, 1, -1.265252),
        (0, 1, 0, 1.593837),
        (1, 0, 0, -0.167696),
        (42, 7, 156187, 13.429697),
        (-1, 131071, 163839, 0.263624),
    ],
)
def test_noise_never_changes(seed: int, position: int, token: int, expected: float) -> None:
    """Users rely on seeded outputs: if this fails, fix the code and keep these numbers."""
    noise = gumbel_reference(uniform_reference(key_of(seed, position), torch.tensor(token)))
    assert noise.item() == pytest.approx(expected, abs=1e-5)


def test_extreme_bits_stay_inside_the_unit_interval() -> None:
    # SplitMix64 is a bijection, and these are the states whose first output is all 0 and all 1.
    states = torch.tensor([7046029254386353131, 3558559446808474027])
    assert splitmix_reference(states, torch.tensor(0)).tolist() == [0, -1]
    assert uniform_reference(states, torch.tensor(0)).tolist() == [2.0**-63, 1 - 2.0**-24]


def test_neighbouring_draws_share_no_stream() -> None:
    keys = noise_key_reference(torch.arange(-200, 200)[:, None], torch.arange(400)).flatten()
    # A key is a place in the generator's one cycle, and a draw reads a vocabulary on from there.
    inverse = pow(0x9E3779B97F4A7C15, -1, 2**64)
    places = torch.tensor(sorted(key * inverse % 2**64 - 2**63 for key in keys.tolist()))
    assert places.diff().min() > 2**20


@pytest.mark.parametrize("neighbour", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, -1, 0), (0, 1, -1)])
def test_neighbours_are_uniform_and_independent(neighbour: tuple[int, int, int]) -> None:
    def cells(seed: int, position: int, token: int) -> Tensor:
        steps = torch.arange(2, 130, 2)
        keys = noise_key_reference(seed + steps[:, None, None], position + steps[:, None])
        return (uniform_reference(keys, token + steps) * 16).long().flatten()

    counts = torch.bincount(cells(0, 0, 0) * 16 + cells(*neighbour), minlength=256)
    assert stats.chisquare(counts).pvalue > 1e-3


def test_largest_noise_of_a_full_vocabulary_is_gumbel() -> None:
    ids = torch.arange(163_840)
    smallest = torch.stack([uniform_reference(key_of(3, p), ids).min() for p in range(500)])
    largest = gumbel_reference(smallest) - torch.tensor(len(ids)).log()
    assert stats.kstest(largest, "gumbel_r").pvalue > 1e-3


@pytest.mark.parametrize(("seed", "position"), DRAWS)
def test_kernel_has_the_same_bits(run_probe: Callable[..., Any], seed: int, position: int) -> None:
    bits, u = run_probe("run_noise", torch.tensor([seed]), torch.tensor([position]), 4096)
    assert torch.equal(bits, splitmix_reference(key_of(seed, position), torch.arange(4096)))
    assert torch.equal(u, uniform_reference(key_of(seed, position), torch.arange(4096)))


def test_gumbel_is_accurate_in_both_tails(run_probe: Callable[..., Any]) -> None:
    u = torch.cat(
        [torch.logspace(-63, -1, 2048, base=2), 1 - torch.logspace(-24, -1, 2048, base=2)]
    )
    exact = -torch.log(-torch.log1p(-u.double()))
    for noise in (gumbel_reference(u), run_probe("run_gumbel", u)):
        torch.testing.assert_close(noise.double(), exact, rtol=3e-7, atol=1e-6)
