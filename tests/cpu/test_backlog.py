import random

import pytest
import torch

from sgl_eagle.cpu.backlog import Backlog, Rows


def rows_for(slots, first):
    tokens = torch.arange(first, first + len(slots))
    return Rows(torch.tensor(slots), tokens, tokens + 1, tokens[:, None].repeat(1, 3).float())


@pytest.mark.parametrize("seed", range(20))
def test_late_writes_leave_the_cache_that_prompt_ones_would(seed):
    rng, backlog, written = random.Random(seed), Backlog(), 0
    prompt, late = torch.zeros(2, 24, 5)

    def write(cache, rows):
        assert len(rows.slots.unique()) == len(rows.slots)
        cache[rows.slots] = torch.column_stack(rows[1:])

    for _ in range(200):
        rows = rows_for(rng.sample(range(24), rng.randint(1, 6)), written)
        written += len(rows.slots)
        write(prompt, rows)
        backlog.add(rows)
        for column in rows:
            column.zero_()
        if backlog.is_full or rng.random() < 0.1:
            write(late, backlog.take())
            assert torch.equal(late, prompt)
            assert backlog.take() is None


def test_it_fills_by_rows_and_not_by_rounds():
    backlog = Backlog()
    backlog.add(rows_for(range(63), 0))
    assert not backlog.is_full
    backlog.add(rows_for([63], 63))
    assert backlog.is_full
    assert len(backlog.take().slots) == 64
    assert not backlog.is_full
