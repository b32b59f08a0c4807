import itertools

from sgl_eagle.runtime.speculation.policy.depths import Load, Round, Schedule, batch_bucket


def test_only_a_batch_larger_than_the_threshold_is_not_drafted():
    schedule = Schedule(lambda _: (4, 1), threshold=2)
    assert [schedule.next_round([100] * size).depth for size in (1, 2, 3, 2)] == [4, 4, 0, 4]
    assert Schedule(lambda _: (4, 1), 0).next_round([5]) == Round(0, load=None)


def test_a_decision_holds_until_it_runs_out_or_the_load_changes():
    asked = []
    schedule = Schedule(lambda load: asked.append(load) or (2, 3), None)
    for size, length in [(5, 100), (6, 100), (5, 100), (5, 100), (7, 100), (7, 600)]:
        schedule.next_round([length] * size)
    assert asked == [Load(4, 0), Load(4, 0), Load(5, 0), Load(5, 1)]


def test_buckets_of_batch_size_are_consecutive_and_end_at_powers_of_two():
    buckets = [[*sizes] for _, sizes in itertools.groupby(range(1, 65), batch_bucket)]
    assert [bucket[-1] for bucket in buckets] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert [batch_bucket(bucket[0]) for bucket in buckets] == list(range(12))
