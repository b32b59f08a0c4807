"""The mix, the held-out split, and the counting of rounds."""

import random
from collections import Counter
from pathlib import Path

import pytest

from sgl_eagle.datagen.states import Entry
from sgl_eagle.train.acceptance import AcceptanceCounts
from sgl_eagle.train.data.dataset import Dataset, StatesFolder

SEEDS = pytest.mark.parametrize("seed", range(10))


def source(name, prompt_hashes, rng):
    entries = [Entry(n, Path(name), 0, rng.randint(2, 120), 1) for n in range(len(prompt_hashes))]
    return StatesFolder(Path(name), "model", [1, 2, 3], entries, prompt_hashes, 0, name)


@SEEDS
def test_an_epoch_follows_the_mix_within_the_token_budget(seed):
    rng = random.Random(seed)
    mix = [1, 2.5, 0.25]
    sources = [source(n, [rng.random() for _ in range(rng.randint(20, 200))], rng) for n in "abc"]
    data = Dataset(sources, mix, 0.1, 110)
    epoch = data.epoch(3, seed, 100)
    assert epoch == data.epoch(3, seed, 100) != data.epoch(4, seed, 100)
    assert all(len(group) == 1 or sum(entry.length for entry in group) <= 100 for group in epoch)
    uses = Counter(entry for group in epoch for entry in group)
    assert max(entry.length for entry in uses) <= 110
    assert not uses.keys() & {entry for entries in data.held_out for entry in entries}
    for entries, passes in zip(data.training, mix, strict=True):
        assert sum(uses[entry] for entry in entries) == round(passes * len(entries))
        assert all(abs(uses[entry] - passes) < 1 for entry in entries)


@SEEDS
def test_no_held_out_prompt_is_trained_on_in_any_folder(seed):
    rng = random.Random(seed)
    prompts = [rng.random() for _ in range(60)]
    sources = [source(name, rng.choices(prompts, k=25), rng) for name in "abc"]
    data = Dataset(sources, [1, 1, 0], 0.2, 1000)
    trained, held = (
        {
            s.prompt_hashes[entry.id]
            for s, entries in zip(sources, side, strict=True)
            for entry in entries
        }
        for side in (data.training, data.held_out)
    )
    assert not trained & held
    assert data.held_out[2] == sources[2].entries


@pytest.mark.parametrize("prompt_hashes", [[0.5, 0.9], [0.5, 0.5]])
def test_two_samples_are_enough(prompt_hashes):
    data = Dataset([source("a", prompt_hashes, random.Random(0))], [1], 0.02, 1000)
    assert [[entry.id for entry in side[0]] for side in (data.held_out, data.training)] == [
        [0],
        [1],
    ]


def test_rounds_begin_where_the_servers_would():
    acceptance = AcceptanceCounts(2)
    # At depth 2, rounds begin at tokens 0, 3, 4 and 6, where only one more token is known.
    acceptance.add(123, [2, 2, 2, 0, 1, 0, 1, 0], draftable=6)
    assert acceptance.as_json() == {
        "samples": 1,
        "response_tokens": 8,
        "vocabulary_coverage": 0.75,
        "depth": 2,
        "rounds": 4,
        "accept_length": 7 / 4,
        "acceptance_by_position": [3 / 4, 1 / 3],
        "accept_length_by_depth": [7 / 4, 7 / 4],
        "by_context": [
            {"from": 0, "to": 127, "rounds": 2, "accept_length": 2.0},
            {"from": 128, "to": 255, "rounds": 2, "accept_length": 1.5},
        ],
    }


@SEEDS
def test_each_depth_is_counted_as_if_alone_and_every_token_once(seed):
    rng = random.Random(seed)
    samples = [(rng.randint(1, 900), rng.choices(range(5), k=rng.randint(2, 300))) for _ in "abc"]
    results = []
    for depth in range(1, 5):
        parts = [AcceptanceCounts(depth) for _ in samples]
        for part, (prompt, matches) in zip(parts, samples, strict=True):
            part.add(prompt, matches, 0)
        results.append(sum(parts, AcceptanceCounts(depth)).as_json())
    assert results[-1]["accept_length_by_depth"] == [r["accept_length"] for r in results]
    emitted = sum(row["rounds"] * row["accept_length"] for row in results[-1]["by_context"])
    assert emitted == pytest.approx(sum(len(matches) - 1 for _, matches in samples))
