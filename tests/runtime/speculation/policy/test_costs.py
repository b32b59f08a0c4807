"""The estimate of what each depth costs, fed with made-up comparisons."""

import random

import numpy as np
import pytest

from sgl_eagle.runtime.speculation.policy.costs import CostEstimator
from sgl_eagle.runtime.speculation.policy.depths import Load, policy_arms

ONE = Load(0, 0)


def known(*loads):
    costs = CostEstimator(policy_arms(3))
    for load in loads:
        costs.add(load)
    return costs


def measure(costs, load, log_ratio):
    for _ in range(4):
        costs.compare(load, 0, 3, log_ratio)


def deepest(costs, load):
    return costs.mean(load)[3] - costs.mean(load)[0]


def test_a_measurement_informs_near_buckets_more_than_far_ones():
    near, far = Load(1, 0), Load(12, 3)
    costs = known(ONE, near, far)
    before = deepest(costs, far)
    measure(costs, ONE, 0.9)
    assert deepest(costs, ONE) == pytest.approx(0.9, abs=0.01)
    assert deepest(costs, ONE) > deepest(costs, near) > deepest(costs, far) > before
    assert costs.std(ONE, 0)[3] < costs.std(near, 0)[3] < costs.std(far, 0)[3]


def test_a_new_bucket_starts_between_its_neighbours():
    costs = known(ONE, Load(4, 0))
    measure(costs, ONE, 0.3)
    measure(costs, Load(4, 0), 0.7)
    costs.add(Load(2, 0))
    assert deepest(costs, Load(2, 0)) == pytest.approx(0.5, abs=0.01)


def test_a_draft_that_measures_as_free_still_costs_something():
    costs = known(ONE)
    costs.compare(ONE, 0, 1, -0.3)
    assert costs.mean(ONE)[1] == pytest.approx(0.01)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_clock_says_the_estimates_stay_finite(seed):
    rng = random.Random(seed)
    loads = rng.sample([Load(batch, context) for batch in range(16) for context in range(6)], 30)
    costs = CostEstimator(policy_arms(3))
    for count, new in enumerate(loads, 1):
        costs.add(new)
        for _ in range(20):
            load = rng.choice(loads[:count])
            first, second = rng.sample(range(4), 2)
            costs.age(load, 8)
            costs.compare(load, first, second, rng.gauss(0, 0.3))
            assert np.isfinite(costs.mean(load)).all()
            assert np.isfinite(costs.std(load, 0)).all()
