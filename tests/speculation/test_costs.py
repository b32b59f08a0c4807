"""The estimate of what each depth costs, fed with made-up comparisons."""

import random

import numpy as np
import pytest

from sgl_eagle.speculation.costs import Costs
from sgl_eagle.speculation.depths import Load

ONE = Load(0, 0)


def known(*loads):
    costs = Costs(3)
    for load in loads:
        costs.add(load)
    return costs


def measure(costs, load, log_ratio, times=1):
    for _ in range(times):
        costs.compare(load, 0, [0.0] * 3, 3, [log_ratio] * 3)


def deepest(costs, load):
    return costs.mean(load)[3] - costs.mean(load)[0]


def test_a_measurement_informs_near_bands_more_than_far_ones():
    near, far = Load(1, 0), Load(12, 3)
    costs = known(ONE, near, far)
    before = deepest(costs, far)
    measure(costs, ONE, 0.9)
    assert deepest(costs, ONE) == pytest.approx(0.9, abs=0.01)
    assert deepest(costs, ONE) > deepest(costs, near) > deepest(costs, far) > before
    assert costs.doubt(ONE, 0)[3] < costs.doubt(near, 0)[3] < costs.doubt(far, 0)[3]


def test_a_new_band_starts_between_its_neighbours():
    costs = known(ONE, Load(4, 0))
    measure(costs, ONE, 0.3)
    measure(costs, Load(4, 0), 0.7)
    costs.add(Load(2, 0))
    assert deepest(costs, Load(2, 0)) == pytest.approx(0.5, abs=0.01)


def test_one_outlier_is_passed_over_and_a_second_is_believed():
    costs = known(ONE)
    measure(costs, ONE, 0.3, times=4)
    measure(costs, ONE, 0.8)
    assert deepest(costs, ONE) == pytest.approx(0.3, abs=0.01)
    measure(costs, ONE, 0.8)
    assert deepest(costs, ONE) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_clock_says_a_deeper_round_costs_more(seed):
    rng = random.Random(seed)
    loads = rng.sample([Load(batch, context) for batch in range(16) for context in range(6)], 30)
    costs = Costs(3)
    for count, new in enumerate(loads, 1):
        costs.add(new)
        for _ in range(20):
            load = rng.choice(loads[:count])
            first, second = rng.sample(range(4), 2)
            level, noise = rng.gauss(0, 0.3), rng.choice([0, 0.02, 0.3])
            before, after = ([rng.gauss(at, noise) for _ in range(3)] for at in (0, level))
            costs.age(load, 8)
            costs.compare(load, first, before, second, after)
            assert (np.diff(costs.mean(load)) > 0).all()
            assert np.isfinite(costs.doubt(load, 0)).all()
