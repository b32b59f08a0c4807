import pytest

from sgl_eagle.runtime.speculation.policy.copies import Lookup
from sgl_eagle.runtime.speculation.stats import SOURCES, Proposal, RoundStats, proposal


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
        "drafter_looks_wrong": False,
        "first_drafts": {"proposed": 0, "accepted": 0},
        "by_source": {source: {"rounds": 0, "proposed": 0, "accepted": 0} for source in SOURCES},
    }


def test_only_its_own_first_drafts_can_make_a_drafter_look_wrong():
    stats = RoundStats()
    stats.record(0, [0] * 1000)
    stats.record_first_drafts([False] * 16)
    assert not stats.drafter_looks_wrong
    stats.record_first_drafts([False] * 15 + [True])
    assert stats.drafter_looks_wrong
    stats.record(7, [7] * 1000)
    assert stats.drafter_looks_wrong
    stats.record_first_drafts([True] * 10)
    assert not stats.drafter_looks_wrong
    assert stats.summary()["first_drafts"] == {"proposed": 42, "accepted": 11}


@pytest.mark.parametrize(
    ("copied", "fork", "depth", "steps", "expected"),
    [
        pytest.param(True, 1, 3, 3, ("copy", 3), id="a copy that leaves the chain"),
        pytest.param(True, 3, 3, 3, ("drafter", 3), id="a copy that repeats the chain"),
        pytest.param(True, 3, 7, 3, ("copy", 7), id="a copy that extends the chain"),
        pytest.param(False, 0, 7, 1, ("drafter", 1), id="a chain with filler"),
        pytest.param(True, 0, 3, 0, ("copy", 3), id="a copy with no drafter"),
        pytest.param(False, 0, 3, 0, None, id="filler alone"),
        pytest.param(True, 0, 0, 0, None, id="an undrafted round"),
    ],
)
def test_the_source_of_a_request_s_drafts(copied, fork, depth, steps, expected):
    assert proposal(Lookup(8, fork, -1, copied, range(depth + 1)), depth, steps) == expected


def test_drafts_are_counted_by_source_and_filler_for_neither():
    stats = RoundStats()
    stats.record_sources([Proposal("copy", 7), Proposal("drafter", 1), None], [5, 2, 1])
    added = stats.record_sources([Proposal("drafter", 3)] * 2, [0, 3])
    assert added == {"drafter": {"rounds": 2, "proposed": 6, "accepted": 3}, "copy": {}}
    assert stats.summary()["by_source"] == {
        "drafter": {"rounds": 3, "proposed": 7, "accepted": 4},
        "copy": {"rounds": 1, "proposed": 7, "accepted": 5},
    }
