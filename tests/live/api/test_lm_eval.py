"""lm-evaluation-harness scores a few examples through the server, as transformers would."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from support.reference import Reference
from support.servers import accepted, serve

pytestmark = pytest.mark.full

HARNESS = "lm-eval[api]==0.4.13"
QUESTIONS = ["hi", "Name a colour.", "What is 2 + 3?", "Où est la gare ?", "Go on", "A\nB"]
CHOICES = ["d", "e", "f", "g", "dg", " no"]
STOPS, LENGTH = ["ge", "ff"], 24
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": CHOICES, "doc_to_target": 0}
    | {"metric_list": [{"metric": "acc"}], "target_delimiter": ""},
    "write": {"output_type": "generate_until", "doc_to_target": "answer"}
    | {"metric_list": [{"metric": "exact_match"}]}
    | {"generation_kwargs": {"until": STOPS, "max_gen_toks": LENGTH}},
}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """Its interpreter. It has an environment of its own, which borrows torch from this one."""
    venv = tmp_path_factory.mktemp("lm-eval")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(
        "\n".join(p for p in sys.path if p.endswith("site-packages"))
    )
    python = venv / "bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", HARNESS], check=True)
    yield python
    shutil.rmtree(venv)


def greedy(reference, prompt):
    ids = reference.model.generate(torch.tensor([prompt]), max_new_tokens=LENGTH, do_sample=False)
    text = reference.tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True)
    return text[: min((text.index(stop) for stop in STOPS if stop in text), default=None)]


def loglikelihood(reference, question, choice):
    """And whether the choice is the greedy one."""
    prompt, ids = (reference.tokenizer.encode(text) for text in (question, choice))
    logprobs = reference.logits(prompt, ids).log_softmax(-1)
    return logprobs[range(len(ids)), ids].sum().item(), logprobs.argmax(-1).tolist() == ids


def write_tasks(folder, answers):
    rows = [{"question": q, "answer": a} for q, a in zip(QUESTIONS, answers, strict=True)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")}}
    for name, task in TASKS.items():
        task = {"task": name, "test_split": "train", "doc_to_text": "question", **data, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(task))


def evaluate(harness, folder, output, *flags):
    """By task: its scores, and each example's responses."""
    command = [harness, "-m", "lm_eval", "run", "--include_path", folder, "--log_samples"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "no_proxy": "127.0.0.1"}
    subprocess.run(
        [*command, "--output_path", output, *flags], env=os.environ | offline, check=True
    )
    (results,) = output.rglob("results_*.json")
    found = {}
    for task, scores in json.loads(results.read_text())["results"].items():
        (samples,) = output.rglob(f"samples_{task}_*.jsonl")
        rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda r: r["doc_id"])
        found[task] = scores, [row["filtered_resps"] for row in rows]
    return found


def test_the_scores_are_those_of_transformers_with_speculation_or_without(
    tmp_path, harness, tiny_llama
):
    target, drafter = tiny_llama
    reference = Reference(target)
    completions = [greedy(reference, reference.tokenizer.encode(q)) for q in QUESTIONS]
    chats = [greedy(reference, reference.chat(question)) for question in QUESTIONS]
    likelihoods = [[loglikelihood(reference, q, choice) for choice in CHOICES] for q in QUESTIONS]
    write_tasks(tmp_path, completions)

    scores = {}
    for mode, flags in {"on": ["--drafter", drafter], "off": []}.items():
        with serve(tmp_path, target, "--speculation", mode, *flags) as server:
            assert bool(accepted([server.generate([50], 60)])) == (mode == "on")
            base = f"model={target},base_url={server.url}/v1"
            plain = evaluate(
                *(harness, tmp_path, tmp_path / mode / "completions"),
                *("--model", "local-completions", "--tasks", "choose,write", "--batch_size", "4"),
                *("--model_args", f"{base}/completions,tokenizer_backend=huggingface"),
            )
            chat = evaluate(
                *(harness, tmp_path, tmp_path / mode / "chat"),
                *("--model", "local-chat-completions", "--tasks", "write", "--apply_chat_template"),
                *("--model_args", f"{base}/chat/completions,num_concurrent=4"),
            )
        for served, expected in zip(plain["choose"][1], likelihoods, strict=True):
            values, are_greedy = zip(*expected, strict=True)
            assert [float(value) for value, _ in served] == pytest.approx(values, abs=1e-3)
            assert [str(flag) for _, flag in served] == [str(flag) for flag in are_greedy]
        assert plain["write"][1] == [[text] for text in completions]
        assert chat["write"][1] == [[text] for text in chats]
        assert plain["write"][0]["exact_match,none"] == 1
        scores[mode] = [plain["choose"][0], plain["write"][0], chat["write"][0]]
    assert scores["on"] == scores["off"]
