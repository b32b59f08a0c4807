"""Properties of the budget's arithmetic, for any backend, shape and limit."""

import math
import random
from dataclasses import replace

import pytest

from sgl_eagle.common.draft_shape import wide_depths
from sgl_eagle.memory.model_specs import model_spec
from sgl_eagle.memory.speculation import (
    BUDGET_MARGIN,
    GIB,
    Serving,
    Speculation,
    default_graph_sizes,
    sizes_serving,
)
from support.large_models import DRAFTER_KINDS, TARGETS, drafter_config

BACKENDS = ["triton", "flashinfer", "trtllm_mla", "trtllm_mha", "fa3", "dsa", "torch_native", "new"]


def any_speculation(draw):
    name, kind = draw.choice(list(TARGETS)), draw.choice([*DRAFTER_KINDS, None])
    largest = draw.choice([0, 8, 100, 512])
    serving = Serving(
        model_spec(TARGETS[name]),
        frozenset(draw.sample(BACKENDS, draw.randint(1, 2))),
        ranks=draw.choice([1, 8]),
        context=draw.choice([4096, 262144]),
        page_size=draw.choice([1, 64]),
        request_limit=draw.choice([1, 37, 4096]),
        graph_sizes=default_graph_sizes(largest, speculates=True) if largest else (),
        prefill_graph_tokens=draw.choice([0, 8192]),
        trtllm_sparse=draw.random() < 0.5,
    )
    depth, switches = draw.randint(1, 6), draw.random() < 0.5
    return Speculation(
        serving,
        kind and model_spec(drafter_config(kind, name)),
        frozenset([draw.choice(BACKENDS)]),
        algorithm="EAGLE3" if kind else draw.choice(["EAGLE", "COPY"]),
        depths=draw.choice([[0, depth], range(depth + 1)]) if switches else [depth],
        topk=1,
        width=depth + 1,
        switches=switches,
        copies=(copies := draw.random() < 0.7),
        wide_depths=wide_depths(depth, None) if copies and switches else (),
    )


@pytest.mark.parametrize("seed", range(60))
def test_the_largest_batch_fits_its_budget_and_grows_with_it(seed):
    speculation = any_speculation(random.Random(seed))
    budgets = [GIB // 2, 3 * GIB, 10 * GIB, 10**6 * GIB]
    batches = [speculation.largest_batch(budget) for budget in budgets]
    assert batches == sorted(batches)
    assert batches[-1] == speculation.target.request_limit
    for budget, batch in zip(budgets, batches, strict=True):
        assert not batch or speculation.footprint(batch).total <= budget
        if batch < speculation.target.request_limit:
            room = budget * (1 - BUDGET_MARGIN)
            assert speculation.footprint(batch + 1).total > room or not speculation.switches


def test_a_round_beyond_the_graphs_is_paid_for():
    speculation = any_speculation(random.Random(0))
    target = replace(speculation.target, graph_sizes=[1, 2], request_limit=4096)
    speculation = replace(speculation, target=target)
    logits = 1000 * speculation.width * target.model.vocabulary * 4
    assert speculation.footprint(1000).total - speculation.footprint(2).total >= logits


@pytest.mark.parametrize("seed", range(20))
def test_only_as_many_wide_depths_are_given_up_as_one_request_needs(seed):
    wanted = replace(any_speculation(random.Random(seed)), depths=[0, 3], width=4, switches=True)
    choices = [replace(wanted, wide_depths=depths) for depths in ([], [7], [7, 15])]
    for choice in choices:
        budget = math.ceil(choice.footprint(1).total / (1 - BUDGET_MARGIN)) + 1
        kept = choices[-1].within(budget)
        assert kept.largest_batch(budget) and kept.widest_round >= choice.widest_round
    assert choices[-1].within(0) == choices[0]


def test_sglangs_graph_sizes():
    assert default_graph_sizes(20, speculates=False) == [1, 2, 4, 8, 12, 16, 20]
    assert default_graph_sizes(11, speculates=True) == [1, 2, 3, 4, 5, 6, 7, 8, 10, 11]
    assert [len(default_graph_sizes(512, each)) for each in (False, True)] == [52, 67]


@pytest.mark.parametrize("seed", range(20))
def test_a_drafted_batch_finds_its_graph_and_no_larger_one_is_captured(seed):
    rng = random.Random(seed)
    sizes, threshold = sorted(rng.sample(range(1, 40), rng.randint(1, 8))), rng.randint(1, 45)
    needed = {min(s for s in sizes if s >= n) for n in range(1, min(threshold, sizes[-1]) + 1)}
    assert sizes_serving(sizes, threshold) == sorted(needed)
