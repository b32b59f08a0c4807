import itertools

import pytest

from sgl_eagle.runtime.speculation.policy.depths import (
    Decision,
    Load,
    Round,
    RoundShape,
    Schedule,
    batch_bucket,
    policy_arms,
)

ARMS = policy_arms(3, [7, 15])
WIDE = ARMS.index(RoundShape(15, 1, is_wide=True))


def test_the_ordinary_arms_are_numbered_by_depth_and_the_wide_ones_follow():
    assert policy_arms(2) == [(0, 0, False), (1, 1, False), (2, 2, False)]
    assert policy_arms(3, [7, 15]) == [
        *policy_arms(3),
        (7, 1, True),
        (7, 3, True),
        (15, 1, True),
        (15, 3, True),
    ]
    assert policy_arms(1, [7]) == [*policy_arms(1), (7, 1, True)]


def test_no_arm_has_steps_without_a_drafter():
    assert policy_arms(1, [7], drafter=False) == [(0, 0, False), (1, 0, False), (7, 0, True)]


def test_only_a_batch_larger_than_the_threshold_is_not_drafted():
    schedule = Schedule(policy_arms(4), lambda _: Decision(4, 1), threshold=2)
    assert [schedule.next_round([100] * size).arm for size in (1, 2, 3, 2)] == [4, 4, 0, 4]
    assert Schedule(ARMS, lambda _: Decision(3, 1), 0).next_round([5]) == Round(0, load=None)


def test_a_decision_holds_until_it_runs_out_or_the_load_changes():
    asked = []
    schedule = Schedule(ARMS, lambda load: asked.append(load) or Decision(2, 3), None)
    for size, length in [(5, 100), (6, 100), (5, 100), (5, 100), (7, 100), (7, 600)]:
        schedule.next_round([length] * size)
    assert asked == [Load(4, 0), Load(4, 0), Load(5, 0), Load(5, 1)]


def holds(decision, copying, wide_limit):
    """Whether a decision made at a copy level of 8 and a wide limit of 15 gets a second round."""
    decisions = iter([decision, Decision(0, 8)])
    schedule = Schedule(ARMS, lambda _: next(decisions), None)
    assert schedule.next_round([100], 8, 15).arm == decision.arm
    return schedule.next_round([100], copying, wide_limit).arm == decision.arm


@pytest.mark.parametrize("is_trial", [False, True])
@pytest.mark.parametrize(
    ("copying", "wide_limit", "expected"),
    [(8, 15, True), (12, 15, True), (4, 15, False), (0, 0, False), (8, 7, False), (12, 0, False)],
)
def test_a_wide_round_ends_at_once_when_the_copying_or_the_wide_limit_falls(
    copying, wide_limit, expected, is_trial
):
    assert holds(Decision(WIDE, 8, is_trial), copying, wide_limit) == expected


@pytest.mark.parametrize("copying", [0, 12])
def test_a_change_in_copying_ends_an_ordinary_decision_but_not_a_trial(copying):
    assert holds(Decision(2, 8), 8, 0)
    assert not holds(Decision(2, 8), copying, 15)
    assert holds(Decision(2, 8, is_trial=True), copying, 15)


def test_the_streak_counts_the_rounds_at_one_load_and_arm():
    arms, streaks = iter([2, 2, 2, 3, 3, 3, 3]), []
    schedule = Schedule(ARMS, lambda _: Decision(next(arms), 1), None)
    for size in (1, 1, 1, 1, 1, 2, 2):
        schedule.next_round([100] * size)
        streaks.append(schedule.streak)
    assert streaks == [1, 2, 3, 1, 2, 1, 2]


def test_buckets_of_batch_size_are_consecutive_and_end_at_powers_of_two():
    buckets = [[*sizes] for _, sizes in itertools.groupby(range(1, 65), batch_bucket)]
    assert [bucket[-1] for bucket in buckets] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert [batch_bucket(bucket[0]) for bucket in buckets] == list(range(12))
