"""Acceptance on random trees, against the CPU backend's port of SGLang's walk."""

import random

import pytest
import torch

from sgl_eagle.kernels.accept import accept_reference
from sgl_eagle.kernels.support.catalog import SHAPES
from sgl_eagle.runtime.cpu.tree import verify_tree_greedy_cpu


def random_trees(rng, requests, width, depth):
    """Few distinct tokens, so that paths are long and siblings repeat one another."""
    children, siblings = (torch.full((requests, width), -1) for _ in range(2))
    for request in range(requests):
        for node in range(width - 1, 0, -1):
            parent = rng.randrange(max(node - 3, 0), node)
            siblings[request, node], children[request, parent] = children[request, parent], node
    tokens, drafts = (
        torch.tensor(rng.choices([5, 6], k=requests * width)).long() for _ in range(2)
    )
    rows = torch.arange(requests * width).view(requests, width)
    return tokens, drafts.view_as(rows), rows, children, siblings, depth


def walk(tokens, drafts, rows, children, siblings, depth):
    int32_tokens, counts = tokens.int(), torch.zeros(len(rows), dtype=torch.int32)
    paths = torch.zeros(len(rows), depth, dtype=torch.int32)
    verify_tree_greedy_cpu(
        predicts=int32_tokens,
        accept_index=paths,
        accept_token_num=counts,
        candidates=drafts,
        retrive_index=rows,
        retrive_next_token=children,
        retrive_next_sibling=siblings,
        target_predict=tokens.view_as(rows),
    )
    return [int32_tokens, counts + 1, paths]


def test_kernel_and_reference_walk_as_sglang_does(run_probe):
    rng = random.Random(0)
    trees = [random_trees(rng, 12, *size) for size in [(1, 1), (2, 2), (4, 4), (10, 3), (37, 9)]]
    expected = [walk(*tree) for tree in trees]
    assert {1, 2, 3, 4} <= set(expected[-1][1].tolist())
    torch.testing.assert_close(run_probe("run_accept", trees), expected)
    torch.testing.assert_close([accept_reference(*tree) for tree in trees], expected)


def test_no_requests(run_probe):
    (results,) = run_probe("run_accept", [random_trees(random.Random(0), 0, 4, 4)])
    assert [result.shape for result in results] == [(0,), (0,), (0, 4)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_verify_replays_in_a_cuda_graph(run_probe):
    torch.testing.assert_close(*run_probe("replay_in_a_graph", SHAPES[0]))
