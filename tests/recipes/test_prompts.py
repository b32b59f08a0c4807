"""The prompts that the built-in drafter's recipe writes."""

import itertools
import re
import runpy
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "recipes/prompts.py"))


def first(count, seed=0):
    words = [f"word{n}" for n in range(100)]
    return list(itertools.islice(SCRIPT["prompts"](words, ["A passage."], seed), count))


def test_they_are_seeded_different_and_filled_in():
    prompts = first(3000)
    assert len(set(prompts)) == 3000
    assert prompts[:50] == first(50) != first(50, seed=1)
    assert not [prompt for prompt in prompts if re.search(r"[{}]|\\n", prompt)]


def test_a_labelled_slot_repeats_its_value():
    surveys = [prompt for prompt in first(3000) if prompt.startswith("In a survey")]
    assert surveys
    for prompt in surveys:
        one, other, *again = re.findall(r"word\d+", prompt)
        assert again == [one, other]


def test_a_passage_is_not_read_as_a_template():
    prompts = itertools.islice(SCRIPT["prompts"](["word"], ["a = {braces}"]), 200)
    assert any("a = {braces}" in prompt for prompt in prompts)
