"""The draft pick against torch, and its noise against the target's."""

import math

import pytest
import torch

from sgl_eagle.kernels.draft_pick import KERNEL, draft_pick_reference, sampling_table
from sgl_eagle.kernels.sample import sample_reference
from sgl_eagle.kernels.support.kernel import Shape

ALL = 1 << 30
# Temperature, top-k, top-p and min-p. SGLang keeps a greedy request as the first.
SETTINGS = [(1.0, 1, 1.0, 0.0), (0.6, ALL, 0.95, 0.0), (2.0, 3, 1.0, 0.0), (1.0, ALL, 1.0, 0.1)]
SEEDS = torch.tensor([0, -1, 0x7654321089ABCDEF, 1 << 31])
TABLE = sampling_table(SEEDS, *map(torch.tensor, zip(*SETTINGS, strict=True)))


def pick(run_probe, logits, slots, *, token_map=None, topk=1, first=False):
    """The tokens and their probabilities, once the kernel and its reference are seen to agree."""
    rows = len(logits)
    positions, arrivals = 1000 * torch.arange(rows), torch.zeros(rows, dtype=torch.int32)
    chain = torch.full((rows, 3), -1)[:, 1]
    slots = torch.tensor(slots, dtype=torch.int64)
    arguments = (logits, positions, token_map, TABLE, slots, arrivals, topk, 0.75, first, chain)
    (found, after), (expected, _) = run_probe("run_with_reference", "draft_pick", arguments)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(after[0], logits, rtol=0, atol=0, equal_nan=True)
    assert after[1].tolist() == (positions + (not first)).tolist()
    assert not after[5].any()
    assert after[9].tolist() == found[1][:, 0].tolist()
    return found[1], found[0]


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("vocab", "topk", "dtype"),
    [
        (1, 1, torch.float32),
        (5, 5, torch.float16),
        (333, 1, torch.bfloat16),
        (333, 3, torch.float32),
    ],
)
def test_odd_shapes(run_probe, vocab, topk, dtype, first):
    torch.manual_seed(vocab)
    logits = torch.randn(8, vocab + 3).to(dtype)[:, :vocab]
    token_map = torch.randperm(163_840)[:vocab]
    tokens, _ = pick(run_probe, logits, [2, 0, 3, 1], token_map=token_map, topk=topk, first=first)
    assert set(tokens.flatten().tolist()) <= set(range(vocab) if first else token_map.tolist())


@pytest.mark.parametrize(("vocab", "topk"), [(163_840, 1), (163_840, 4), (65_537, 16)])
def test_rows_that_are_split_across_blocks(run_probe, vocab, topk):
    torch.manual_seed(topk)
    logits = torch.randn(2, vocab)
    logits[0, [7, 40_000, vocab - 1]] = 9
    tokens, _ = pick(run_probe, logits, [0, 1], topk=topk)
    assert tokens[0, :3].tolist() == [7, 40_000, vocab - 1][:topk]


def test_a_greedy_request_gets_torchs_top_k_and_softmax(run_probe):
    torch.manual_seed(0)
    logits = torch.randn(3, 77) - 5
    tokens, probs = pick(run_probe, logits, [0], topk=4)
    torch.testing.assert_close((probs, tokens), tuple(logits.softmax(1).topk(4)))


@pytest.mark.parametrize("topk", [1, 3])
def test_rows_that_are_not_finite_give_tokens_in_range(run_probe, topk):
    inf, nan = math.inf, math.nan
    logits = torch.tensor([[nan] * 3, [-inf] * 3, [nan, -inf, 0], [0, inf, inf]]).repeat(2, 1)
    tokens, probs = pick(run_probe, logits, [0, 1], topk=topk)
    expected = [[0, 1, 2], [0, 1, 2], [2, 0, 1], [1, 2, 0]] * 2
    assert tokens.tolist() == [row[:topk] for row in expected]
    assert probs.isfinite().all()


def test_no_rows(run_probe):
    assert pick(run_probe, torch.zeros(0, 9), [])[0].shape == (0, 1)


@pytest.mark.parametrize("first", [False, True])
def test_at_full_strength_a_perfect_drafter_picks_the_targets_draw(first):
    torch.manual_seed(0)
    rows, token_map = 64, torch.randperm(500)[:40]
    logits, positions = torch.randn(rows, 40), torch.randint(10_000, (rows,))
    seeds = torch.randint(-(1 << 63), (1 << 63) - 1, (rows,))
    settings = [torch.full((rows,), value) for value in (0.6, ALL, 1.0, 0.0)]
    settings[1] = settings[1].int()
    target = torch.full((rows, 500), -math.inf).index_copy(1, token_map, logits)
    drawn = sample_reference(target, *settings, seeds, positions + (1 if first else 2))
    where = (sampling_table(seeds, *settings), torch.arange(rows), torch.zeros(rows).int())
    _, tokens, _ = draft_pick_reference(logits, positions, token_map, *where, 1, 1.0, first)
    assert (token_map[tokens] if first else tokens)[:, 0].tolist() == drawn.tolist()


def test_the_example(run_probe):
    arguments = KERNEL.example(Shape("odd", 1001, 333, 100, 3, 20), 3, torch.device("cpu"))
    (found, _), (expected, _) = run_probe("run_with_reference", "draft_pick", arguments)
    torch.testing.assert_close(found, expected)
    assert KERNEL.bytes_moved(*arguments) == 3 * 333 * 4 + 2 * 3 * 8 + 333 * 8


def test_a_chain_picks_a_trees_best_token_though_it_skips_most_of_the_noise():
    torch.manual_seed(0)
    logits = torch.randn(400, 500) * torch.logspace(-1, 1, 400)[:, None]
    arguments = (
        logits,
        torch.arange(400),
        None,
        TABLE,
        torch.arange(400) % 4,
        torch.zeros(400).int(),
    )
    chain, tree = (draft_pick_reference(*arguments, topk, first=True)[1] for topk in (1, 2))
    assert chain[:, 0].tolist() == tree[:, 0].tolist() != logits.argmax(1).tolist()
