"""The depth policy, simulated on cost curves shaped like those of real machines."""

import math
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest

from support.simulation import (
    FAIR,
    GOOD,
    LONG,
    MACHINES,
    USELESS,
    Simulation,
    dense_gpu,
    kimi,
    tokens_per_round,
)

BATCHES = [1, 2, 4, 8, 16, 32, 64, 128]


@cache
def steady_loads(machine, delay, seed):
    """One cold start's outcome at each batch size. The cases of 1 and 3 seeds share their first."""
    cost, rates, noise = MACHINES[machine]
    simulation = Simulation(cost, noise=noise, delay=delay, seed=seed)
    batches = random.Random(delay).sample(BATCHES, len(BATCHES))
    return {batch: simulation.run([batch] * 1000, rates) for batch in batches}


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize("machine", MACHINES)
def test_within_3_percent_of_the_best_fixed_depth_at_every_load(machine, delay, seeds):
    """From a cold start, and with every trial counted."""
    starts = [steady_loads(machine, delay, seed=delay + 2 * n) for n in range(seeds)]
    for batch in BATCHES:
        outcomes = [each[batch] for each in starts]
        assert np.median([each.share_of_best for each in outcomes]) > 0.97, batch
        assert min(each.fixed_seconds[0] / each.seconds for each in outcomes) > 0.97, batch


@pytest.mark.parametrize("seed", range(8))
def test_a_sudden_crowd_is_drafted_for_only_until_that_is_timed(seed):
    """What one user taught says to draft, and for 64 that takes nearly four plain steps."""
    cost, rates, noise = MACHINES["steep-cpu"]
    simulation = Simulation(cost, noise=noise, seed=seed)
    assert simulation.run([1] * 200, rates).depths[0] < 20
    assert simulation.run([64] * 8, rates).depths[0] >= 3


def small_cpu(batch, context, depth):
    """Fitted to the default model on 2 cores, where depth 1 about ties per round from 16 up."""
    rows = batch * (depth + 1)
    drafting = 2 + 0.15 * batch + 2.7 * depth if depth else 0
    return (18 + max(20, 8 + 0.8 * rows) + 0.5 * rows + 0.9 * batch + drafting) / 1000


def time_a_burst(simulation, texts, depths=(None, 0, 1, 2, 3)):
    """The burst's seconds at each fixed depth, and under the policy as depth None."""
    return {fixed: simulation.burst(texts, fixed) for fixed in depths}


@cache
def repeated_bursts(cost, rates, noise, tokens, seed):
    """One cold start's seconds at each batch size. The cases of 1 and 3 seeds share their first."""
    simulation = Simulation(cost, noise=noise, seed=seed)
    seconds = {batch: Counter() for batch in (1, 4, 16, 32, 64)}
    for batch, total in seconds.items():
        for _ in range(max(12, 100 // batch)):
            total.update(time_a_burst(simulation, simulation.texts(batch, rates, tokens)))
    return seconds


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize(
    ("cost", "rates", "noise", "tokens"),
    [(small_cpu, FAIR, 0.08, 64), (kimi, GOOD, 0.02, 128), (dense_gpu, GOOD, 0.02, 128)],
)
def test_a_burst_ends_as_soon_as_at_the_best_fixed_depth(cost, rates, noise, tokens, seeds):
    starts = [repeated_bursts(cost, tuple(rates), noise, tokens, seed) for seed in range(seeds)]
    for batch in starts[0]:
        seconds = sum((each[batch] for each in starts), Counter())
        assert seconds[0] / seconds[None] > 0.98, batch
        assert min(seconds.values()) / seconds[None] > 0.97, batch


def shared_cpu(batch, context, depth):
    """Like the default model on a 2.0 GHz Xeon, whose speed jumps by a third between rounds."""
    rows = batch * (depth + 1)
    drafting = 10 + (7 + 0.3 * batch) * depth if depth else 1
    return (92 + max(42, 20 + 2.4 * rows) + 0.5 * rows + 1.6 * batch + drafting) / 1000


@pytest.mark.parametrize("seed", range(8))
def test_jumps_in_speed_do_not_make_a_useless_drafter_look_free(seed):
    simulation = Simulation(shared_cpu, noise=0.06, jump=1.35, seed=seed)
    assert simulation.run([1] * 1200, USELESS).share_of_best > 0.97


def test_a_few_bursts_at_each_load_are_enough_when_the_speed_jumps():
    """As in a sweep: a short warm-up, then the loads in turn. One start alone varies by 2%."""
    seconds = {batch: Counter() for batch in (1, 2, 4, 8, 16, 32, 64)}
    for seed in range(24):
        simulation = Simulation(shared_cpu, noise=0.06, jump=1.35, seed=seed)
        for batch in seconds:
            simulation.burst(simulation.texts(batch, FAIR, 24))
        for batch in [*seconds] * 6:
            seconds[batch].update(time_a_burst(simulation, simulation.texts(batch, FAIR, 64)))
    for batch, each in seconds.items():
        assert each[0] / each[None] > 0.98, batch
        assert min(each.values()) / each[None] > 0.97, batch


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_first_round_at_each_new_depth_does_not_mislead(seed):
    simulation = Simulation(dense_gpu, cold=1.3, seed=seed)
    for batch in random.Random(seed).sample(BATCHES, len(BATCHES)):
        assert simulation.run([batch] * 1000, GOOD).share_of_best > 0.97, batch


def test_a_burst_takes_the_shallower_of_two_depths_whose_rounds_tie():
    def tie(batch, context, depth):
        return tokens_per_round(GOOD, depth) * (1 if depth else 1.5)

    simulation = Simulation(tie, noise=0.01)
    seconds = Counter()
    for _ in range(12):
        seconds.update(time_a_burst(simulation, simulation.texts(16, GOOD, 128), (None, 1, 3)))
    assert seconds[1] < seconds[3] * 0.9
    assert seconds[None] < (seconds[1] + seconds[3]) / 2


def test_the_crossover_moves_with_the_context_length():
    simulation = Simulation(kimi)
    for context, drafts in [(300, True), (2 * LONG, False), (300, True)]:
        outcome = simulation.run([32] * 1000, GOOD, context)
        assert outcome.share_of_best > 0.97
        assert (outcome.depths[0] < 100) if drafts else (outcome.depths[0] > 900)
    assert simulation.run([32] * 1000, GOOD, LONG).share_of_best > 0.97


@pytest.mark.parametrize("machine", MACHINES)
def test_a_load_that_keeps_moving(machine):
    cost, rates, noise = MACHINES[machine]
    rng, batches = random.Random(0), [1]
    for step in range(6000):
        wanted = 1 + 60 * (1 - math.cos(step / 480))
        change = rng.choice([-1, 1, np.sign(wanted - batches[-1])]) * (rng.random() < 0.4)
        batches.append(max(1, batches[-1] + int(change)))
    assert Simulation(cost, noise=noise).run(batches, rates).share_of_best > 0.97


@pytest.mark.parametrize("batch", [1, 8, 64])
@pytest.mark.parametrize("machine", MACHINES)
def test_backs_off_from_a_useless_drafter_and_comes_back(machine, batch):
    cost, rates, noise = MACHINES[machine]
    simulation = Simulation(cost, noise=noise)
    assert simulation.run([batch] * 1500, USELESS).share_of_best > 0.97
    assert simulation.run([batch] * 1500, USELESS).share_of_best > 0.99
    simulation.run([batch] * 1500, rates)
    assert simulation.run([batch] * 1500, rates).share_of_best > 0.97
    simulation.run([batch] * 1000, USELESS)
    assert simulation.run([batch] * 1000, USELESS).share_of_best > 0.97


@pytest.mark.parametrize("seed", range(4))
def test_a_tie_does_not_flap(seed):
    def tie(batch, context, depth):
        return tokens_per_round(FAIR, depth)

    simulation = Simulation(tie, noise=0.08, seed=seed)
    simulation.run([4] * 1000, FAIR)
    assert simulation.run([4] * 4000, FAIR).switches < 4000 / 20


def test_a_higher_limit_is_used():
    outcome = Simulation(dense_gpu, deepest=7).run([1] * 2000, [0.9] * 7)
    assert outcome.depths.most_common(1)[0][0] > 5
    assert outcome.share_of_best > 0.97


def test_the_threshold_caps_it():
    simulation = Simulation(kimi, threshold=13)
    assert simulation.run([13] * 300, GOOD).depths[0] < 30
    assert set(simulation.run([14] * 300, GOOD).depths) == {0}
