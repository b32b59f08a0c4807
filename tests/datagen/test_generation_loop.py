"""Reading prompts, resuming, retrying and dispatch, with no model."""

import asyncio
import itertools
import json
import random
import subprocess
import sys

import pytest

from sgl_eagle.client import http as client
from sgl_eagle.client import prompts
from sgl_eagle.client.http import Client, RequestError, retrying
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.datagen.chat_template import Unusable
from sgl_eagle.datagen.corpus import read_samples
from sgl_eagle.datagen.generation_loop import DOUBTS_BEFORE_TRIAL
from sgl_eagle.datagen.sets import IdSet, SeenPrompts
from support import generation
from support.generation import Scripted, collect
from support.sockets import answering, http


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
    fates = [True, False, Unusable("long"), RequestError("busy", 503), RequestError("key", 401)]
    for _ in range(5):
        try:
            collect(out, Scripted(lambda _: rng.choices(fates, [40, 9, 3, 3, 1])[0]), 200)
        except SglEagleError:
            pass
        finally:
            assert len(set(ids(out))) == len(ids(out))
    assert collect(out, Scripted(), 200).samples == 200
    assert ids(out) == list(range(200))


def test_a_model_may_skip_thinking_for_long_stretches(tmp_path):
    totals = collect(tmp_path / "c", Scripted(lambda number: number is None or number == 60), 100)
    assert (totals.samples, totals.with_reasoning) == (100, 1)


@pytest.mark.parametrize("total", [22, 1000])
def test_nothing_is_kept_once_reasoning_has_gone(tmp_path, total):
    calls = itertools.count()
    with pytest.raises(SglEagleError, match="reasoning has gone missing"):
        collect(tmp_path / "c", Scripted(lambda _: next(calls) < 20), total)
    assert len(ids(tmp_path / "c")) == 20
    assert next(calls) < 20 + 2 * DOUBTS_BEFORE_TRIAL


@pytest.mark.parametrize("error", [Unusable("too long"), RequestError("broken", 500)])
def test_bad_prompts_are_skipped_but_a_bad_server_stops_the_run(tmp_path, error):
    totals = collect(tmp_path / "c", Scripted(lambda n: error if n in range(50) else True), 60)
    assert (totals.skipped, ids(tmp_path / "c")) == (50, list(range(50, 60)))
    with pytest.raises(SglEagleError, match=str(error)):
        collect(tmp_path / "c", Scripted(lambda _: error), 10**9)


@pytest.mark.parametrize(
    ("answer", "waits"),
    [
        (http("", "503 Busy"), [1, 2, 4, 8, 16, 32, 60, 60]),
        (http("", "429 Slow down\r\nRetry-After: 10"), [10, 10, 10, 10, 16, 32, 60, 60]),
        (http("", "400 Bad"), []),
    ],
)
def test_retries_back_off(monkeypatch, answer, waits):
    slept, heard = [], []

    async def sleep(seconds):
        slept.append(seconds)

    async def ask(url):
        async with Client(url) as session:
            await retrying(lambda: session.get("/"), 8, lambda _: None)

    monkeypatch.setattr(client.asyncio, "sleep", sleep)
    with answering(answer, heard) as url, pytest.raises(RequestError):
        asyncio.run(ask(url))
    assert len(heard) == len(waits) + 1
    assert all(1 <= real / wait <= 1.25 for real, wait in zip(slept, waits, strict=True))


def test_the_compact_sets_agree_with_a_set():
    rng = random.Random(0)
    plain, numbers, seen = set(), IdSet(), SeenPrompts()
    for _ in range(5000):
        number = rng.choice([0, 8000, 2**62]) + rng.randrange(2000)
        assert (number in numbers) == (number in plain) != seen.add([number])
        plain.add(number)
        numbers.add(number)


@pytest.mark.parametrize("size", [1, 7, 64])
def test_prompts_and_places_do_not_depend_on_the_size_of_a_read(tmp_path, monkeypatch, size):
    monkeypatch.setattr(prompts, "_READ_CHARACTERS", size)
    rng, file = random.Random(size), tmp_path / "p"
    texts = ["x" * rng.randint(1, 900) for _ in range(30)]
    array = json.dumps([{"n": 1e-9, "prompt": text} for text in texts])
    for content in (array, "\n".join(texts)):
        file.write_text(content)
        assert [prompt[0]["content"] for prompt in prompts.read_prompts(file)] == texts
    file.write_text(f"{array[:-1]}, oops]")
    with pytest.raises(SglEagleError, match=rf"line 1: .* column {len(array) + 2}\."):
        list(prompts.read_prompts(file))
