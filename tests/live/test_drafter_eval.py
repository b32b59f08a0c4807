"""What `drafter eval` predicts, against what a server then measures."""

import json
import sys

import pytest

from sgl_eagle.datagen.corpus import read_samples
from sgl_eagle.datagen.states import read_entries
from sgl_eagle.launch.options import DEFAULT_MODEL
from support import training
from support.servers import DRAFTER_ALONE, launch, serve, sgl_eagle

pytestmark = pytest.mark.full


def drafter(*arguments):
    result = sgl_eagle("drafter", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def rounds(replies):
    return sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)


def accept_length(replies):
    return sum(len(reply["output_ids"]) - 1 for reply in replies) / rounds(replies)


def test_eval_is_within_5_percent_of_the_server(tmp_path):
    corpus, states = tmp_path / "corpus.jsonl", tmp_path / "states"
    flags = ["--samples=12", "--max-tokens=96", "--temperature=0"]
    drafter("generate", "--target", DEFAULT_MODEL, "--out", corpus, *flags)
    drafter("extract", corpus, "--out", states)
    predicted = json.loads(drafter("eval", "builtin", states, "--json"))

    with serve(tmp_path, *DRAFTER_ALONE, "--speculative-num-steps=3") as server:

        def accepted_so_far():
            return server.speculation()["accepted_by_position"]

        before = accepted_so_far() or [0, 0, 0]
        replies = server.generate([sample.prompt_ids for sample in read_samples(corpus)], 96)
        counts = [after - earlier for after, earlier in zip(accepted_so_far(), before, strict=True)]
    measured, by_position = accept_length(replies), [count / rounds(replies) for count in counts]
    assert measured > 1.5
    assert predicted["accept_length"] == pytest.approx(measured, rel=0.05)
    assert predicted["acceptance_by_position"] == pytest.approx(by_position, rel=0.05)


def test_sglangs_own_launcher_and_worker_serve_what_train_writes(tmp_path):
    """With no check or translation by `serve`. The tree is patched, as a CPU needs it to be."""
    target = training.target(tmp_path / "target")
    states = training.write_states(tmp_path / "states", target)
    flags = ["--vocabulary=8", "--batch-tokens=256", "--learning-rate=0.01"]
    training.run("train", states, "--out", tmp_path / "drafter", *flags)
    tree = sgl_eagle("patch", "apply").stdout.splitlines()[-1]
    command = [
        *(sys.executable, "-m", "sglang.launch_server", "--model-path", target),
        *("--speculative-algorithm=EAGLE3", "--speculative-draft-model-path", tmp_path / "drafter"),
        *("--speculative-num-steps=3", "--speculative-eagle-topk=1"),
        *("--speculative-num-draft-tokens=4", "--eagle-worker=stock", "--max-total-tokens=4096"),
    ]
    with launch(tmp_path, command, env={"PYTHONPATH": tree}, ready="fired up") as server:
        entries = read_entries(states)
        prompts = [entry.read("tokens")[: entry.prompt_length].tolist() for entry in entries]
        sampling = [
            {"temperature": 0, "max_new_tokens": entry.length - entry.prompt_length}
            for entry in entries
        ]
        replies = server.post(
            "/generate", {"input_ids": prompts, "sampling_params": sampling}
        ).json()
    predicted = training.run("eval", tmp_path / "drafter", states)["accept_length"]
    assert predicted > 1.6
    assert predicted == pytest.approx(accept_length(replies), rel=0.05)
