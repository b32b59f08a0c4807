import random

import pytest

from sgl_eagle.speculation.policy import ThresholdPolicy


def test_only_a_batch_larger_than_the_threshold_is_not_drafted():
    policy = ThresholdPolicy(depth=4, threshold=3)
    assert [policy.get_steps_for_batch(size) for size in range(1, 6)] == [4, 4, 4, 0, 0]
    assert ThresholdPolicy(depth=4, threshold=0).get_steps_for_batch(1) == 0


def test_without_graphs_no_depth_asks_for_any():
    policy = ThresholdPolicy(depth=3, threshold=8)
    policy.set_cuda_graph_bs(None)
    assert [policy.cuda_graph_bs_for_step(step) for step in policy.candidate_steps] == [None, None]


@pytest.mark.parametrize("seed", range(50))
def test_every_batch_finds_the_graph_that_it_would_have_without_a_threshold(seed):
    rng = random.Random(seed)
    sizes = rng.sample(range(1, 40), rng.randint(1, 8))
    policy = ThresholdPolicy(depth=rng.randint(1, 7), threshold=rng.randint(0, 45))
    policy.set_cuda_graph_bs(sizes)
    assert all(policy.cuda_graph_bs_for_step(step) for step in policy.candidate_steps)
    for batch in range(1, max(sizes) + 1):
        captured = policy.cuda_graph_bs_for_step(policy.get_steps_for_batch(batch))
        assert min(s for s in captured if s >= batch) == min(s for s in sizes if s >= batch)
