import pytest

from sgl_eagle.runtime.speculation.policy.bursts import Bursts


def decode(bursts, requests, rounds):
    """`requests` gives each one's first round, its limit and the tokens that it really writes."""
    penalties = []
    for now in range(rounds):
        left = {
            name: limit - (now - start)
            for name, (start, limit, length) in enumerate(requests)
            if start <= now < start + length
        }
        bursts.record(left)
        penalties.append(bursts.tail_penalty())
    return penalties


def waves(size, limit, length):
    return [(start, limit, length) for start in (0, length) for _ in range(size)]


@pytest.mark.parametrize(("size", "penalty"), [(1, 0), (2, 0.015), (8, 0.045), (256, 0.06)])
def test_the_penalty_grows_with_a_burst_once_requests_are_known_to_end_at_their_limit(
    size, penalty
):
    penalties = decode(Bursts(3), waves(size, 50, 50), 100)
    assert penalties == pytest.approx([0] * 50 + [penalty] * 50)


def test_requests_that_stop_before_their_limit_have_no_penalty():
    assert set(decode(Bursts(3), waves(16, 32768, 50), 100)) == {0}


def test_requests_that_arrive_one_after_another_have_no_penalty():
    steady = [(start, 100, 100) for start in range(0, 400, 3)]
    assert set(decode(Bursts(3), steady, 400)) == {0}


def test_a_batch_is_all_new_only_if_it_shares_no_request_with_the_last_round():
    bursts = Bursts(3)
    assert bursts.all_new(["a"])
    bursts.record({"a": 9, "b": 9})
    assert not bursts.all_new(["b", "c"])
    assert bursts.all_new(["c"])
