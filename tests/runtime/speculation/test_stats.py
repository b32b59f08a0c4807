from sgl_eagle.runtime.speculation.stats import RoundStats


def test_a_position_counts_only_the_rounds_that_drafted_it():
    stats = RoundStats()
    for depth, accepted in [(3, [3, 1]), (3, [0, 2]), (0, [0, 0, 0]), (1, [1])]:
        stats.record(depth, accepted)
    assert stats.summary() == {
        "depth": 1,
        "switches": 2,
        "rounds_by_depth": {"0": 3, "1": 1, "3": 4},
        "proposed_by_position": [5, 4, 4],
        "accepted_by_position": [4, 2, 1],
    }


def test_only_drafted_rounds_can_make_a_drafter_look_wrong():
    stats = RoundStats()
    stats.record(0, [0] * 1000)
    stats.record(3, [0] * 16)
    assert not stats.drafter_looks_wrong
    stats.record(1, [0] * 15 + [1])
    assert stats.drafter_looks_wrong
    stats.record(1, [1] * 10)
    assert not stats.drafter_looks_wrong
