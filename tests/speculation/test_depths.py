import itertools
import random

import pytest

from sgl_eagle.speculation.depths import Load, Round, Schedule, batch_band, graph_sizes


def rounds(schedule, batches):
    launched = [schedule.next_round(batch, [100] * len(batch)) for batch in batches]
    return [(each.depth, each.kv_only) for each in launched]


def test_only_a_batch_larger_than_the_threshold_is_not_drafted():
    schedule = Schedule(lambda _: (4, 1), threshold=2, kv_only=False)
    assert rounds(schedule, ["a", "ab", "abc", "ab"]) == [(n, False) for n in (4, 4, 0, 4)]
    assert Schedule(lambda _: (4, 1), 0, kv_only=True).next_round("a", [5]) == Round(0, True)


def test_the_whole_drafter_runs_once_before_a_request_is_drafted_again():
    schedule = Schedule(lambda _: (3, 1), threshold=1, kv_only=True)
    off, priming, on = (0, True), (0, False), (3, False)
    assert rounds(schedule, ["a", "ab", "a", "a", "ab", "c"]) == [on, off, priming, on, off, on]


def test_a_prefill_makes_no_draft_only_if_the_next_round_would_not_use_it():
    schedule = Schedule(lambda _: (3, 1), threshold=1, kv_only=True)
    assert not schedule.skip_first_draft(joins_others=False)
    rounds(schedule, ["ab"])
    assert not schedule.skip_first_draft(joins_others=False)
    assert schedule.skip_first_draft(joins_others=True)
    assert rounds(schedule, ["c", "c"]) == [(0, False), (3, False)]
    assert not schedule.skip_first_draft(joins_others=True)


@pytest.mark.parametrize(("depth", "threshold"), [(0, None), (3, 0)])
def test_a_server_that_stays_off_makes_no_draft_for_a_lone_request_either(depth, threshold):
    schedule = Schedule(lambda _: (depth, 1), threshold, kv_only=True)
    rounds(schedule, ["a"])
    assert schedule.skip_first_draft(joins_others=False)


@pytest.mark.parametrize("seed", range(20))
def test_no_request_is_drafted_from_a_pass_that_made_no_draft(seed):
    rng = random.Random(seed)
    schedule = Schedule(lambda _: (rng.randint(0, 3), rng.randint(1, 4)), 3, kv_only=True)
    has_draft, names = {}, itertools.count()
    for _ in range(200):
        has_draft = {name: value for name, value in has_draft.items() if rng.random() < 0.8}
        while not has_draft or rng.random() < 0.3:
            has_draft[next(names)] = rng.random() < 0.5 or not schedule.skip_first_draft(
                rng.random() < 0.5
            )
        round_ = schedule.next_round(list(has_draft), [100] * len(has_draft))
        assert round_.depth == 0 or all(has_draft.values())
        has_draft = dict.fromkeys(has_draft, not round_.kv_only)


def test_a_decision_holds_until_it_runs_out_or_the_load_changes():
    asked = []
    schedule = Schedule(lambda load: asked.append(load) or (2, 3), None, kv_only=True)
    for size, length in [(5, 100), (6, 100), (5, 100), (5, 100), (7, 100), (7, 600)]:
        schedule.next_round(range(size), [length] * size)
    assert asked == [Load(4, 0), Load(4, 0), Load(5, 0), Load(5, 1)]


def test_bands_of_batch_size_are_consecutive_and_end_at_powers_of_two():
    bands = [[*sizes] for _, sizes in itertools.groupby(range(1, 65), batch_band)]
    assert [band[-1] for band in bands] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert [batch_band(band[0]) for band in bands] == list(range(12))


@pytest.mark.parametrize("seed", range(20))
def test_a_drafted_batch_finds_its_graph_and_no_larger_one_is_captured(seed):
    rng = random.Random(seed)
    sizes, threshold = sorted(rng.sample(range(1, 40), rng.randint(1, 8))), rng.randint(1, 45)
    needed = {min(s for s in sizes if s >= n) for n in range(1, min(threshold, sizes[-1]) + 1)}
    assert graph_sizes(sizes, rng.randint(1, 7), threshold) == sorted(needed)
    assert graph_sizes(sizes, 0, threshold) == graph_sizes(sizes, 3, None) == sizes
