"""The estimate of what copies are worth, fed with made-up lookups."""

import math
import random

import pytest

from sgl_eagle.runtime.speculation.policy.copies import CopyEstimator, Lookup, copy_level
from sgl_eagle.runtime.speculation.policy.depths import RoundShape

MAX_MATCH, DEEPEST = 32, 7
COPY, RIVAL, NEITHER = [*range(10, 11 + DEEPEST)], 1, 2
ORDINARY = RoundShape(3, 3)


def lookup(match):
    """The drafter's first draft is not the copy's."""
    return Lookup(match, 0, RIVAL, match > 0, COPY if match else [-1] * len(COPY))


def teach(estimator, chances, steps=0):
    """`chances(match)` gives the chance that the next token is the copy's, and the drafter's."""
    rng, matches = random.Random(0), range(1, MAX_MATCH + 1)
    for _ in range(400):
        weights = ([*chances(match), 1 - sum(chances(match))] for match in matches)
        outputs = [rng.choices([COPY[0], RIVAL, NEITHER], each) for each in weights]
        estimator.record(steps, [*map(lookup, matches)], outputs, [0] * len(matches))
    return estimator


@pytest.mark.parametrize(
    ("runs", "level"),
    [
        ([0], 0),
        ([3], 0),
        ([4], 4),
        ([7], 4),
        ([8], 8),
        ([16], 12),
        ([32], 12),
        ([32] * 8, 12),
        ([32, 0], 6),
        ([32] + [0] * 11, 1),
        ([32] + [0] * 12, 0),
    ],
)
def test_the_copy_level_rises_with_the_runs_and_their_share_of_the_batch(runs, level):
    assert copy_level(runs) == level


def test_the_estimates_converge_to_each_length_s_rate():
    def rate(match):
        return 0.1 if match <= 2 else 0.8 if match <= 8 else 0.5

    estimator = teach(CopyEstimator(MAX_MATCH, DEEPEST), lambda match: (rate(match), 0))
    tokens = estimator.forecast([0], 0).tokens
    assert tokens[0].tolist() == [1] * len(tokens[0])
    for match in range(1, MAX_MATCH + 1):
        assert tokens[match, 1] == pytest.approx(1 + rate(match), abs=0.06), match
        rates = [rate(match + at) for at in range(DEEPEST)]
        expected = sum(math.prod(rates[:drafts]) for drafts in range(DEEPEST + 1))
        assert tokens[match, DEEPEST] == pytest.approx(expected, rel=0.1), match


def test_the_least_match_falls_when_copies_beat_the_drafter_and_rises_when_they_lose():
    estimator = CopyEstimator(MAX_MATCH, DEEPEST)
    assert 1 < estimator.min_match(ORDINARY) < MAX_MATCH
    assert teach(estimator, lambda _: (0.7, 0.2), steps=3).min_match(ORDINARY) == 1
    # The kernel adds the fork, which is under the steps where the two disagree.
    beyond_any = MAX_MATCH + ORDINARY.steps
    assert teach(estimator, lambda _: (0.2, 0.7), steps=3).min_match(ORDINARY) == beyond_any
    assert estimator.min_match(RoundShape(3, 0)) == 1


def test_the_least_match_is_where_copies_begin_to_win():
    def chances(match):
        return (0.8, 0.1) if match > 8 else (0.1, 0.8)

    assert teach(CopyEstimator(MAX_MATCH, DEEPEST), chances, steps=3).min_match(ORDINARY) == 9


@pytest.mark.parametrize(
    ("match", "output", "run"),
    [
        (5, COPY[:1], 6),
        (5, COPY, 13),
        (30, COPY, MAX_MATCH),
        (5, [*COPY[:3], NEITHER], 0),
        (0, [NEITHER], 0),
    ],
)
def test_a_run_lasts_while_every_new_token_is_the_copy_s(match, output, run):
    assert CopyEstimator(MAX_MATCH, DEEPEST).record(0, [lookup(match)], [output], [match]) == [run]


@pytest.mark.parametrize("unseen", [0, 1, DEEPEST + 1])
@pytest.mark.parametrize("runs", [[0], [MAX_MATCH], [0, 0, 2, 9, 9, 30, MAX_MATCH]])
def test_the_shares_of_a_forecast_sum_to_one(runs, unseen):
    shares = CopyEstimator(MAX_MATCH, DEEPEST).forecast(runs, unseen).shares
    assert shares.sum() == pytest.approx(1)
    assert shares.min() > -1e-12


def test_a_run_may_have_ended_in_the_round_whose_result_is_not_in():
    estimator = teach(CopyEstimator(MAX_MATCH, DEEPEST), lambda _: (0.9, 0))
    # Requests with no run find no match from here on.
    for _ in range(16):
        estimator.record(0, [lookup(0)] * 256, [[NEITHER]] * 256, [0] * 256)
    assert estimator.forecast([20, 0], 0).shares[[0, 20]] == pytest.approx([0.5, 0.5], abs=0.01)
    late = estimator.forecast([20], 4).shares
    assert late[[0, 20, 24]] == pytest.approx([1 - 0.9**4, 0, 0.9**4], abs=0.06)
