"""Copy drafts in Triton and in torch, against the rule in plain Python."""

import pytest
import torch

from sgl_eagle.kernels.copy_drafts import (
    COPIED,
    COPY,
    FORK,
    KERNEL,
    MATCH,
    MAX_MATCH,
    RIVAL,
    SearchTiling,
    batch_of,
    copy_drafts,
    copy_drafts_reference,
)
from sgl_eagle.kernels.support.catalog import SHAPES
from support.copy_cases import FAR_ROW_REPORT, expected_outputs, random_batch

# Blocks so small that a match crosses them, and that a split takes several.
SMALL_BLOCKS = SearchTiling(splits=3, block=32)


def test_the_reference_follows_the_rule():
    for seed in range(100):
        arguments = random_batch(seed)
        expected = expected_outputs(*arguments)
        assert [each.tolist() for each in copy_drafts_reference(*arguments)] == expected, seed


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 200), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_the_kernel_follows_the_rule(run_probe, seeds):
    for seed in seeds:
        arguments = random_batch(seed)
        found = run_probe("run_copy_drafts", arguments, SMALL_BLOCKS if seed % 4 else None)
        assert found == expected_outputs(*arguments), seed


def test_the_check_at_start_reaches_every_choice():
    short, long = KERNEL.hard_cases(SHAPES[0], "cpu")
    assert copy_drafts_reference(*short)[1][:, [MATCH, FORK, RIVAL, COPIED, COPY]].tolist() == [
        [1, 2, -1, 1, 2],
        [2, 1, 9, 1, 3],
        [1, 0, 2, 0, 5],
        [3, 0, 4, 0, -1],
        [3, 0, 7, 1, 4],
        [MAX_MATCH, 0, 8, 1, 7],
        [0, 0, 6, 0, -1],
        [0, 0, 2, 0, -1],
    ]
    drafts, report, table = copy_drafts_reference(*long)
    assert report[0, MATCH] == MAX_MATCH
    assert drafts[0].tolist() == table[0, 35_001:35_032].tolist() != table[0, 1025:1056].tolist()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter counts loads")
@pytest.mark.parametrize(
    ("row", "tokens", "least", "most"),
    [
        pytest.param(0, torch.arange(8192), 1, 1.04, id="no match"),
        pytest.param(0, torch.zeros(8192), 1, 1.07, id="a run of one token"),
        pytest.param(-1, torch.zeros(8192), 0, 0, id="padding"),
    ],
)
def test_loads_follow_the_length_and_not_the_width(run_probe, row, tokens, least, most):
    table = tokens.int()[None]
    arguments = batch_of(table, [row], [3000], [[int(tokens[3000])]])
    assert least <= run_probe("count_copy_loads", arguments) / (3000 * 4) <= most


@pytest.mark.full
def test_offsets_do_not_overflow(run_probe):
    assert run_probe("copy_from_a_far_row") == FAR_ROW_REPORT


def test_no_requests():
    table, *per_request, settings, drafts, report = random_batch(0)
    none = [each[:0] for each in (*per_request, drafts, report)]
    assert copy_drafts(table, *none[:3], settings, *none[3:])[1].shape == (0, report.shape[1])


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda table: table[:, ::2], "table must be contiguous"),
        (1, torch.Tensor.long, "rows: found .torch.int64"),
        (3, lambda chains: chains.repeat(1, 2), "chains: found 6 columns, expected 1 to 4"),
        (6, lambda report: report[:, 1:], r"report: found .*\(4, 7\)., expected .*\(4, 8\)"),
    ],
)
def test_a_wrong_argument_is_named(index, spoil, message):
    arguments = list(random_batch(0, width=9, depth=3, max_steps=2))
    arguments[index] = spoil(arguments[index])
    with pytest.raises(AssertionError, match=message):
        copy_drafts(*arguments)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_changed_contents(run_probe):
    captured, replayed = (random_batch(seed, width=3000, depth=7, max_steps=3) for seed in (0, 1))
    assert run_probe("replay_copy_in_a_graph", captured, replayed) == expected_outputs(*replayed)
