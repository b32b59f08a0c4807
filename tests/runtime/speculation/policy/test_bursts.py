import pytest

from sgl_eagle.runtime.speculation.policy.bursts import Bursts


def decode(bursts, requests, rounds):
    """`requests` gives each one's first round, its limit and the tokens that it really writes."""
    drags = []
    for now in range(rounds):
        left = {
            name: limit - (now - start)
            for name, (start, limit, length) in enumerate(requests)
            if start <= now < start + length
        }
        bursts.record(left)
        drags.append(bursts.drag())
    return drags


def waves(size, limit, length):
    return [(start, limit, length) for start in (0, length) for _ in range(size)]


@pytest.mark.parametrize(("size", "drag"), [(1, 0), (2, 0.015), (8, 0.045), (256, 0.06)])
def test_a_burst_drags_by_its_size_once_requests_are_known_to_end_at_their_limit(size, drag):
    drags = decode(Bursts(3), waves(size, 50, 50), 100)
    assert drags == pytest.approx([0] * 50 + [drag] * 50)


def test_requests_that_stop_before_their_limit_do_not():
    assert set(decode(Bursts(3), waves(16, 32768, 50), 100)) == {0}


def test_nor_do_requests_that_arrive_one_after_another():
    steady = [(start, 100, 100) for start in range(0, 400, 3)]
    assert set(decode(Bursts(3), steady, 400)) == {0}
