"""The CPU's argmax and draft pick against torch."""

import random

import pytest
import torch

from sgl_eagle.kernels import draft_pick as reference
from sgl_eagle.runtime.cpu.kernels import picks


@pytest.mark.parametrize("vocab", [1, 255, 256, 700, 49152])
def test_argmax_takes_the_first_of_a_tie_and_skips_nan(vocab):
    torch.manual_seed(vocab)
    logits = torch.randn(7, vocab + 2).mul_(2).round_()[:, 1:-1]
    logits[0], logits[1, -1], logits[2, ::2] = -torch.inf, 99, torch.nan
    assert picks.argmax(logits).equal(logits.nan_to_num(-torch.inf, neginf=-torch.inf).argmax(1))


@pytest.mark.parametrize("seed", range(20))
def test_a_draft_is_the_references(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, vocab, first = rng.randint(1, 40), rng.choice([4, 300, 3000]), seed % 2 == 0
    table = torch.randint(-(1 << 31), 1 << 31, (16, 50), dtype=torch.int32)
    table[reference.TOP_K.value] = torch.tensor(rng.choices([1, 3, 1 << 30], k=50))
    for field, top in ((reference.TEMPERATURE, 2), (reference.TOP_P, 1), (reference.MIN_P, 0.1)):
        table.view(torch.float32)[field.value] = top * torch.rand(50)
    logits, slots = torch.randn(rows, vocab), torch.randint(50, (rows,))
    token_map = rng.choice([None, torch.randperm(9000)[:vocab]])
    positions = torch.randint(9000, (rows,)).repeat(2, 1)
    chains, arrivals = torch.zeros(2, rows, 3, dtype=torch.int64), table.new_zeros(rows)

    inputs = (token_map, table, slots)
    found = picks.draft_pick(logits, positions[0], *inputs, 0.9, first, chains[0, :, 1])
    expected = reference.draft_pick_reference(
        logits, positions[1], *inputs, arrivals, 1, 0.9, first, chains[1, :, 1]
    )
    torch.testing.assert_close((*found, positions[0], chains[0]), (*expected, chains[1]))
