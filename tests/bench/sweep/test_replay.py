"""The requests of a replay, and the arrivals of an open loop."""

import itertools
import json
import random

import pytest
from scipy.stats import kstest

from sgl_eagle.bench.sweep.replay import Replay, choose_conversations, turn_lengths
from sgl_eagle.bench.sweep.results import Point
from sgl_eagle.bench.sweep.sessions import Session, with_arrivals
from sgl_eagle.bench.sweep.workload import WARMUP

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


@pytest.fixture
def replay_of(sweep_of):
    def make(path=None, max_turns=None, seed=0):
        conversations, _ = choose_conversations(path, seed, 100, max_turns)
        return Replay(sweep_of(["on"], seed=seed).settings, conversations)

    return make


@pytest.mark.parametrize(
    ("roles", "lengths"),
    [
        ("suata", [2, 4]),
        ("suatt", [2, 5]),
        ("u", [1]),
        ("sauaau", [3, 6]),
        ("usa", [2]),
        ("uas", [1]),
        ("sa", []),
    ],
)
def test_a_turn_is_a_reply_that_someone_waited_for(roles, lengths):
    assert turn_lengths([{"role": ROLES[role]} for role in roles]) == lengths


def test_each_turn_has_the_tools_and_the_logged_history(replay_of):
    replay = replay_of()
    sessions = replay.sessions(Point(0, 0, len(replay.conversations)), 0)
    assert 12 <= len(sessions) <= 16
    for session, logged in zip(sessions, replay.conversations, strict=True):
        log = list(logged.conversation.messages)
        replies = [n for n, message in enumerate(log) if message["role"] == "assistant"]
        assert [body["messages"] for body in session.bodies] == [log[:n] for n in replies]
        assert 4 <= len(replies) <= 6
        assert all(len(body["tools"]) == 5 for body in session.bodies)
        assert any(message.get("tool_calls") for message in session.bodies[-1]["messages"])


@pytest.mark.parametrize("seed", range(8))
def test_users_share_the_system_prompt_and_no_turn(replay_of, seed):
    rng = random.Random(seed)
    point, repeat, turns = Point(0.6, 0, rng.randint(15, 50)), rng.randrange(5), rng.randint(1, 6)
    sessions = replay_of(None, turns, seed).sessions(point, repeat)
    assert sessions == replay_of(None, turns, seed).sessions(point, repeat)
    openings = [session.bodies[0]["messages"] for session in sessions]
    assert len({system["content"] for system, _ in openings}) == 1
    assert len({task["content"][:24] for _, task in openings}) == point.concurrency
    for session in sessions:
        assert min(turns, 4) <= len(session.bodies) <= turns
        for earlier, later in itertools.pairwise(body["messages"] for body in session.bodies):
            assert later[: len(earlier)] == earlier != later
    seeds = [body["seed"] for session in sessions for body in session.bodies]
    assert len(set(seeds)) == len(seeds)


def test_a_log_that_holds_one_conversation_at_two_lengths_gives_no_false_hits(tmp_path, replay_of):
    chat = [{"role": ROLES[role], "content": f"text {n}"} for n, role in enumerate("uau")]
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps({"messages": chat[:n]}) + "\n" for n in (1, 3)))
    sessions = replay_of(path).sessions(Point(0, 0, 2), 0)
    assert [s.bodies[0]["messages"][0]["content"] for s in sessions] == ["text 0", "#2\ntext 0"]


def test_repeats_take_the_next_conversations_and_a_warm_up_is_short(replay_of):
    replay = replay_of()
    names = [s.name for repeat in range(7) for s in replay.sessions(Point(0, 0, 2), repeat)]
    assert len(set(names)) == 14
    assert [len(s.bodies) for s in replay.sessions(Point(0, 0, 2), WARMUP)] == [2, 2]


def test_the_digest_follows_what_is_replayed():
    choices = [(0, 3, None), (0, 3, None), (1, 3, None), (0, 3, 2), (0, 4, None)]
    first, again, *others = (choose_conversations(None, *each)[1].digest for each in choices)
    assert first == again and len({first, *others}) == 4


@pytest.mark.parametrize("seed", range(4))
def test_arrivals_are_one_poisson_process_that_keeps_each_sessions_order(seed):
    rng = random.Random(seed)
    rate = rng.uniform(0.1, 100)
    sessions = [Session([{}] * rng.randint(1, 9)) for _ in range(200)]
    timed = with_arrivals(sessions, rate, str(seed))
    assert timed == with_arrivals(sessions, rate, str(seed)) != with_arrivals(sessions, rate, "x")
    assert all(len(s.arrivals) == len(s.bodies) for s in timed)
    assert all(list(s.arrivals) == sorted(s.arrivals) for s in timed)
    times = sorted(time for session in timed for time in session.arrivals)
    gaps = [rate * (later - earlier) for earlier, later in itertools.pairwise(times)]
    assert times[0] == 0 and kstest(gaps, "expon").pvalue > 0.01
