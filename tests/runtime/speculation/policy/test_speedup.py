import random

import pytest

from sgl_eagle.runtime.speculation.policy.auto import AutoPolicy
from sgl_eagle.runtime.speculation.policy.depths import Load, Round, Schedule, policy_arms
from sgl_eagle.runtime.speculation.policy.speedup import SpeedupEstimator
from support.simulation import MACHINES, Simulation


def run(estimator, seconds, cost, tokens, count=1):
    for _ in range(count):
        round_ = Round(0)
        estimator.record_time(round_, seconds, cost)
        estimator.record_tokens(round_, tokens)


def test_nothing_is_estimated_before_a_whole_round():
    estimator = SpeedupEstimator()
    estimator.record_prefill(1)
    estimator.record_tokens(Round(0), 2)
    assert estimator.value is None


def test_prefill_dilutes_the_gain():
    estimator = SpeedupEstimator()
    run(estimator, 0.015, 1.5, 3)
    assert estimator.value == pytest.approx(2)
    estimator.record_prefill(0.015)
    assert estimator.value == pytest.approx(1.5, abs=1e-3)


def test_a_resting_drafter_counts_as_a_loss_and_a_stall_does_not():
    estimator = SpeedupEstimator()
    for share in (0.04, 0.6, 0.04):
        estimator.record_overhead(share)
    run(estimator, 0.1, 1, 1)
    assert estimator.value == pytest.approx(0.96)


def test_the_estimate_follows_the_load():
    estimator = SpeedupEstimator()
    run(estimator, 0.015, 1.5, 3, count=10_000)
    run(estimator, 0.1, 1, 1, count=500)
    assert estimator.value == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_times_and_tokens_find_each_other_however_late(seed):
    rng, estimator = random.Random(seed), SpeedupEstimator()
    rounds = [(Round(0), rng.uniform(1, 3), rng.uniform(1, 8)) for _ in range(200)]
    calls = []
    for at, (round_, cost, tokens) in enumerate(rounds):
        calls.append((at + rng.uniform(0, 5), estimator.record_time, round_, cost * 1e-6, cost))
        calls.append((at + rng.uniform(0, 5), estimator.record_tokens, round_, tokens))
    for _, call, *arguments in sorted(calls, key=lambda each: each[0]):
        call(*arguments)
    expected = sum(each[2] for each in rounds) / sum(each[1] for each in rounds)
    assert estimator.value == pytest.approx(expected, rel=1e-4)


def test_each_round_says_why_it_has_its_depth():
    arms = policy_arms(3)
    policy = AutoPolicy(arms)
    schedule = Schedule(arms, lambda load: policy.decide(load, schedule.streak), threshold=1)
    reasons = []
    for _ in range(200):
        round_ = schedule.next_round([10])
        policy.record_time(round_.load, round_.arm, 0.01 * (1 + 0.1 * round_.arm))
        policy.record_acceptance(round_.load, round_.arm, [min(round_.arm, len(reasons) % 3)])
        reasons.append(round_.reason)
    assert (reasons[0], reasons[-1]) == ("measuring", "fastest")
    assert "trial" in reasons
    assert policy.cost(Load.of([10]), 3) == pytest.approx(1.3, rel=0.05)
    assert schedule.next_round([10, 10]).reason == "threshold"


@pytest.mark.parametrize("seed", range(12))
def test_depth_0_is_timed_even_where_drafting_clearly_wins(seed):
    """Kimi's rounds cost far more than the prior says, which no choice of depth would reveal."""
    cost, rates, noise = MACHINES["kimi"]
    simulation = Simulation(cost, noise=noise, seed=seed)
    [(depth, _)] = simulation.run([1] * 600, rates).depths.most_common(1)
    estimate = simulation._policy.cost(Load.of([300]), depth)
    assert estimate == pytest.approx(cost(1, 300, depth) / cost(1, 300, 0), rel=0.1)
