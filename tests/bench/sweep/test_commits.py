"""A sweep keeps to one commit of a model and a drafter that are on Hugging Face."""

import json
import shutil
from pathlib import Path

import pytest

from sgl_eagle.bench.sweep.results import FILE, load
from sgl_eagle.bench.sweep.runner import Sweep
from sgl_eagle.cli import bench
from sgl_eagle.cli.main import main
from sgl_eagle.launch.plan import drafter_model, target_model

OLD, NEW = "a" * 40, "b" * 40
RELEASED = Path(__file__).parents[1] / "results_v1.json"
FLAGS = {"model": "--revision", "drafter": "--speculative-draft-model-revision"}


@pytest.fixture
def move(tmp_path, tiny_llama, monkeypatch):
    """Points a repository's main branch at a commit, in a cache that has both."""

    def point(role, commit):
        (tmp_path / f"hub/models--org--{role}/refs/main").write_text(commit)

    for role, folder in zip(FLAGS, tiny_llama, strict=True):
        for commit in (OLD, NEW):
            shutil.copytree(folder, tmp_path / f"hub/models--org--{role}/snapshots/{commit}")
        (tmp_path / f"hub/models--org--{role}/refs").mkdir()
        point(role, OLD)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return point


@pytest.fixture
def sweep(tmp_path, move, monkeypatch):
    """The command up to its first server. It then stores a cell, and its plans are kept."""

    def command(*flags):
        words = ["org/model", "--drafter=org/drafter", "--arms=on", "--device=cpu", *flags]
        return main(["bench", "sweep", *words, "--side-by-side=2", f"--out={tmp_path / 'out'}"])

    def run(self):
        command.plans = self.plans
        self.results.cells.append(cell)
        self.results.save(self.folder)

    shutil.copy(RELEASED, tmp_path / FILE)
    cell = next(each for each in load(tmp_path).cells if (each.arm, each.group) == ("off", 0))
    monkeypatch.setattr(Sweep, "run", run)
    monkeypatch.setattr(bench, "_report", lambda *_: None)
    return command


@pytest.mark.parametrize("role", FLAGS)
def test_a_new_commit_is_refused_and_the_advised_flag_resumes(sweep, move, tmp_path, capsys, role):
    assert (sweep(), sweep()) == (0, 0)
    move(role, NEW)
    assert sweep() == 1
    said = capsys.readouterr().err
    assert f"commit {OLD} of the {role}, not {NEW}" in said and f"{FLAGS[role]} {OLD}" in said
    assert sweep(FLAGS[role], NEW) == 1
    assert sweep(FLAGS[role], OLD) == 0
    assert len(load(tmp_path / "out").cells) == 3


def test_an_arm_that_starts_later_gets_the_same_commits(sweep, move):
    assert sweep() == 0
    for role in FLAGS:
        move(role, NEW)
    plan = sweep.plans["on"]
    assert target_model(plan.options).fetch().name == drafter_model(plan).fetch().name == OLD


def test_a_file_without_commits_resumes(sweep, tmp_path):
    assert sweep() == 0
    stored = json.loads((tmp_path / "out" / FILE).read_text())
    assert stored["machine"].pop("commits") == dict.fromkeys(FLAGS, OLD)
    (tmp_path / "out" / FILE).write_text(json.dumps(stored))
    assert sweep() == 0
    assert len(load(tmp_path / "out").cells) == 2
