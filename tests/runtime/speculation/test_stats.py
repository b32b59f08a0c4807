from sgl_eagle.runtime.speculation.tally import Tally


def test_a_position_counts_only_the_rounds_that_drafted_it():
    tally = Tally()
    for depth, accepted in [(3, [3, 1]), (3, [0, 2]), (0, [0, 0, 0]), (1, [1])]:
        tally.record(depth, accepted)
    assert tally.summary() == {
        "depth": 1,
        "switches": 2,
        "rounds_by_depth": {"0": 3, "1": 1, "3": 4},
        "proposed_by_position": [5, 4, 4],
        "accepted_by_position": [4, 2, 1],
    }


def test_only_drafted_rounds_can_make_a_drafter_look_wrong():
    tally = Tally()
    tally.record(0, [0] * 1000)
    tally.record(3, [0] * 16)
    assert not tally.drafter_looks_wrong
    tally.record(1, [0] * 15 + [1])
    assert tally.drafter_looks_wrong
    tally.record(1, [1] * 10)
    assert not tally.drafter_looks_wrong
