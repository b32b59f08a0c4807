import random
from collections import Counter

import pytest

from sgl_eagle.bench.sweep.results import Point
from sgl_eagle.bench.sweep.schedule import key_of, remaining, server_groups, set_aside_unfinished
from sgl_eagle.bench.sweep.workload import WARMUP, Workload, choose_prompts
from sgl_eagle.client.prompts import Conversation

ARMS = ["on", "auto", "stock", "on:depth=1", "on:depth=2", "stock-adaptive"]


@pytest.mark.parametrize("seed", range(40))
def test_every_cell_runs_once_wherever_a_kill_falls(sweep_of, seed):
    rng = random.Random(seed)
    side_by_side, arms = rng.randint(1, 8), ARMS[: rng.randint(0, 6)]
    repeats = [rng.randint(1, 5) for _ in range(3)]
    results = sweep_of(arms, lambda *_: 1, side_by_side, repeats=repeats, temperature=[0, 1])
    planned = Counter(map(key_of, results.cells))
    assert len(planned) == planned.total() == results.planned_cells
    assert sorted(arm for group in results.groups for arm in group[1:]) == sorted(arms)
    assert all(group[0] == "off" for group in results.groups)
    assert all(len(group.arms) <= side_by_side for group in server_groups(results))
    assert not remaining(results)

    saved = results.cells = results.cells[: rng.randrange(len(results.cells))]
    set_aside_unfinished(results)
    assert results.cells + results.set_aside == saved
    assert len(results.set_aside) < side_by_side
    left = [key for group in remaining(results) for block in group.blocks for key in block.keys]
    assert Counter([*map(key_of, results.cells), *left]) == planned


@pytest.mark.parametrize("others", range(1, 7))
def test_each_arm_takes_each_place_equally_often(sweep_of, others):
    (group,) = server_groups(sweep_of(ARMS[:others], concurrency=[1], repeats=[2 * (others + 1)]))
    places = Counter(place for block in group.blocks for place in enumerate(block.arms))
    assert list(places.values()) == [2] * (others + 1) ** 2


def test_arms_in_turn_go_out_and_back(sweep_of):
    turns = server_groups(sweep_of(["on", "auto"], side_by_side=1))
    assert [group.arms for group in turns] == [("off",), ("on",), ("auto",), ("on",), ("off",)]


def test_repeats_go_through_every_prompt_before_any_comes_again(sweep_of):
    prompts, chosen = choose_prompts(None, seed=0)
    workload = Workload(sweep_of(["on"]).settings, prompts)
    bodies = [
        b for n in range(chosen.count // 4) for b in workload.requests(Point(0.5, 0, 4), n, 4)
    ]
    assert len({body["messages"][0]["content"] for body in bodies}) == chosen.count >= 64
    assert len({body["seed"] for body in bodies}) == chosen.count
    assert choose_prompts(None, seed=0)[0] == prompts != choose_prompts(None, seed=1)[0]
    assert workload.requests(Point(0, 0, 1), WARMUP, 4)[0]["messages"] != bodies[0]["messages"]


def test_added_context_has_its_length_and_no_shared_prefix(sweep_of):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    workload = Workload(sweep_of(["on"]).settings, [Conversation(chat)])
    bodies = workload.requests(Point(0, 1000, 8), 0, 3.5)
    assert bodies == workload.requests(Point(0, 1000, 8), 0, 3.5)
    texts = [body["messages"][1]["content"] for body in bodies]
    assert all(3500 < len(text) < 3550 and text.endswith("Why?") for text in texts)
    assert len({text[:20] for text in texts}) == 8
    assert all(body["messages"][0] == chat[0] for body in bodies)
