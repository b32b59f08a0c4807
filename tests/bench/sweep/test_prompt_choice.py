"""The prompts that a sweep takes from a file, new or resumed."""

import json
import shutil
import tracemalloc

import pytest

from sgl_eagle.bench.sweep import workload
from sgl_eagle.bench.sweep.replay import choose_conversations
from sgl_eagle.bench.sweep.results import Point, begin_or_resume, load
from sgl_eagle.bench.sweep.workload import Workload, choose_prompts
from sgl_eagle.common.errors import SglEagleError, UsageError
from support.prompt_files import RELEASED, SAMPLES, TOOL, save, user


def test_requests_carry_their_tools_and_context_goes_to_the_user(sweep_of):
    logged = json.loads((SAMPLES / "tool-last.jsonl").read_text())
    prompts, _ = choose_prompts(SAMPLES / "tool-last.jsonl", 0)
    requests = Workload(sweep_of(["on"]).settings, prompts).requests
    (padded,) = requests(Point(0, 10, 1), 0, 4)
    assert padded["messages"][0]["content"].endswith("notes aside.\n\nWhat time is it?")
    assert padded["messages"][1:] == logged["messages"][1:]
    (plain,) = requests(Point(0, 0, 1), 0, 4)
    assert {name: plain[name] for name in logged} == logged


def test_the_digest_covers_tools_and_the_column(tmp_path):
    plain = save(tmp_path / "a.jsonl", [{"prompt": "Why?", "text": "How?"}])
    tools = save(tmp_path / "b.jsonl", [{"prompt": "Why?", "tools": [TOOL]}])
    choices = [choose_prompts(plain, 0), choose_prompts(tools, 0), choose_prompts(plain, 0, "text")]
    assert len({chosen.digest for _, chosen in choices}) == 3
    with pytest.raises(UsageError, match="--prompts FILE"):
        choose_prompts(None, 0, "text")


@pytest.mark.parametrize(
    "choose",
    [
        lambda path: choose_prompts(path, 0, "text"),
        lambda path: choose_conversations(path, 0, 10, None, "text"),
    ],
    ids=["prompts", "replay"],
)
def test_only_the_sample_of_a_file_is_held_in_memory(tmp_path, monkeypatch, choose):
    monkeypatch.setattr(workload, "MAX_PROMPTS", 10)
    path = save(tmp_path / "p.jsonl", [{"text": "x" * 10_000}] * 500)
    tracemalloc.start()
    try:
        assert choose(path)[1].count == 10
        assert tracemalloc.get_traced_memory()[1] < 1_000_000  # of 5 MB
    finally:
        tracemalloc.stop()


def test_the_builtin_prompts_keep_their_released_digest(version_1):
    settings = json.loads(version_1.read_text())["settings"]
    assert choose_prompts(None, settings["seed"])[1].model_dump() == settings["prompts"]


def resume(folder):
    prompts, chosen = choose_prompts(folder / "prompts.jsonl", 0, out=folder)
    fresh = load(folder).model_copy(update={"cells": []})
    fresh.settings.prompts = chosen
    return prompts, begin_or_resume(folder, fresh, keep_groups=True)


def test_a_released_sweep_resumes_with_the_prompts_that_it_began_with(tmp_path, capsys):
    folder = shutil.copytree(RELEASED, tmp_path / "sweep")
    prompts, results = resume(folder)
    assert (len(prompts), len(results.cells)) == (6, 2)
    assert {"messages": [user("What time is it?")]} in [prompt.body() for prompt in prompts]
    assert "an earlier release began this run" in capsys.readouterr().err
    assert choose_prompts(folder / "prompts.jsonl", 0)[1] != results.settings.prompts

    (folder / "prompts.jsonl").write_text(
        (RELEASED / "prompts.jsonl").read_text().replace("comet", "star")
    )
    with pytest.raises(SglEagleError, match="was begun with prompts"):
        resume(folder)
