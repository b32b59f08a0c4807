"""Resuming, skipping and dispatch, with no model."""

import itertools
import random
import subprocess
import sys

import pytest

from sgl_eagle.client.http import RequestError
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.datagen.chat_template import UnusablePromptError
from sgl_eagle.datagen.corpus import read_samples
from sgl_eagle.datagen.generation_loop import SUSPECTS_BEFORE_CANARY
from sgl_eagle.datagen.sets import IdSet, SeenPrompts
from support import generation
from support.generation import StubGenerator, run_loop


def ids(out):
    return sorted(sample.id for sample in read_samples(out))


def test_100_000_prompts_take_no_more_memory_than_10_000(tmp_path):
    command = [sys.executable, "-P", generation.__file__, tmp_path, "10000", "100000"]
    small, large = map(int, subprocess.check_output(command).split())
    print(f"peak: {small:,} and {large:,} bytes")
    assert large - small < 500_000  # A plain set of the finished ids would add 3 MB.


@pytest.mark.parametrize("seed", range(10))
def test_whatever_goes_wrong_resuming_ends_with_each_sample_once(tmp_path, seed):
    rng, out = random.Random(seed), tmp_path / "c"
    outcomes = [
        True,
        False,
        UnusablePromptError("long"),
        RequestError("busy", 503),
        RequestError("key", 401),
    ]
    for _ in range(5):
        try:
            run_loop(out, StubGenerator(lambda _: rng.choices(outcomes, [40, 9, 3, 3, 1])[0]), 200)
        except SglEagleError:
            pass
        finally:
            assert len(set(ids(out))) == len(ids(out))
    assert run_loop(out, StubGenerator(), 200).samples == 200
    assert ids(out) == list(range(200))


def test_a_model_may_skip_thinking_for_long_stretches(tmp_path):
    totals = run_loop(
        tmp_path / "c", StubGenerator(lambda number: number is None or number == 60), 100
    )
    assert (totals.samples, totals.with_reasoning) == (100, 1)


@pytest.mark.parametrize("total", [22, 1000])
def test_nothing_is_kept_once_reasoning_has_gone(tmp_path, total):
    calls = itertools.count()
    with pytest.raises(SglEagleError, match="reasoning has gone missing"):
        run_loop(tmp_path / "c", StubGenerator(lambda _: next(calls) < 20), total)
    assert len(ids(tmp_path / "c")) == 20
    assert next(calls) < 20 + 2 * SUSPECTS_BEFORE_CANARY


@pytest.mark.parametrize("error", [UnusablePromptError("too long"), RequestError("broken", 500)])
def test_bad_prompts_are_skipped_but_a_bad_server_stops_the_run(tmp_path, error):
    totals = run_loop(
        tmp_path / "c", StubGenerator(lambda n: error if n in range(50) else True), 60
    )
    assert (totals.skipped, ids(tmp_path / "c")) == (50, list(range(50, 60)))
    with pytest.raises(SglEagleError, match=str(error)):
        run_loop(tmp_path / "c", StubGenerator(lambda _: error), 10**9)


def test_the_compact_sets_agree_with_a_set():
    rng = random.Random(0)
    plain, numbers, seen = set(), IdSet(), SeenPrompts()
    for _ in range(5000):
        number = rng.choice([0, 8000, 2**62]) + rng.randrange(2000)
        assert (number in numbers) == (number in plain) != seen.add([number])
        plain.add(number)
        numbers.add(number)
