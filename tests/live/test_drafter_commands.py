"""generate, extract, train and serve, in a chain, on a tiny model that thinks."""

import itertools
import json
import shutil
import subprocess
import threading
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgl_eagle.cli.main import main
from sgl_eagle.client import http as client
from sgl_eagle.datagen.corpus import read_header, read_samples
from sgl_eagle.datagen.generation_loop import SUSPECTS_BEFORE_CANARY
from sgl_eagle.datagen.states import read_entries, read_manifest
from sgl_eagle.train.model.network import Drafter
from support.gateway import gateway
from support.reference import Reference
from support.servers import COMMAND, DRAFTER_ALONE, environment, serve, sgl_eagle
from support.thinker import ANSWER, QUOTE, QUOTING, THOUGHT

DEPTH = 3
# They share a start, and some are longer than a prefill chunk.
QUESTIONS = [f"What is {n} + {'1234567890' * (n % 5)}?{QUOTE * (n % 4 == 3)}" for n in range(48)]
UNSEEN = ["Why is the sky blue?", "Name a prime.", f"How do I write tags?{QUOTE}"]
GREEDY = ("--temperature=0", "--max-tokens=40")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    lines = (json.dumps({"turns": [question]}) for question in QUESTIONS)
    (folder / "prompts.jsonl").write_text("\r\n\r\n".join(lines), "utf-16")
    return folder


@pytest.fixture(scope="module")
def target(thinking_model):
    return thinking_model[0]


@pytest.fixture(scope="module")
def reference(target):
    return Reference(target)


@pytest.fixture(scope="module")
def server(work, target, thinking_model):
    """The target, with an untrained drafter."""
    folder = shutil.copytree(thinking_model[1], work / "untrained")
    torch.manual_seed(0)
    fresh = Drafter(json.loads((folder / "config.json").read_text())).state_dict()
    save_file(load_file(folder / "model.safetensors") | fresh, folder / "model.safetensors")
    with serve(work, target, "--drafter", folder, *DRAFTER_ALONE) as server:
        yield server


def drafter(*arguments):
    return main(["drafter", *map(str, arguments)])


def answering(work, url, out):
    return ["generate", "--url", url, "--prompts", work / "prompts.jsonl", "--out", out, *GREEDY]


def by_id(corpus):
    return sorted(read_samples(corpus), key=lambda sample: sample.id)


@pytest.fixture(scope="module")
def corpus(work, server):
    assert drafter(*answering(work, server.url, work / "corpus.jsonl")) == 0
    return work / "corpus.jsonl"


@pytest.fixture(scope="module")
def states(work, corpus):
    assert drafter("extract", corpus, "--out", work / "states", "--chunked-prefill-size=64") == 0
    return work / "states"


@pytest.fixture(scope="module")
def trained(work, target, states):
    flags = ["--vocabulary=32", "--batch-tokens=256", "--epochs=6", "--learning-rate=1e-2"]
    result = sgl_eagle("drafter", "train", states, "--out", work / "drafter", *flags)
    assert result.returncode == 0, result.stderr
    with serve(work, target, "--drafter", work / "drafter", *DRAFTER_ALONE) as server:
        yield server


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.01)


def test_the_corpus_keeps_the_thinking_that_the_template_drops(corpus, reference):
    samples = by_id(corpus)
    assert [sample.prompt_ids for sample in samples] == list(map(reference.chat, QUESTIONS))
    for question, sample in zip(QUESTIONS, samples, strict=True):
        answer = QUOTING if QUOTE in question else ANSWER
        text = reference.tokenizer.decode(sample.response_ids)
        assert (text, sample.truncated) == (f"{THOUGHT}</think>{answer}<|im_end|>", False)
    assert read_header(corpus)["reasoning"] is True


def test_the_target_invents_distinct_prompts(tmp_path, server, reference, capsys):
    def babble(body):
        """This model never learned a user's part. Every prompt comes twice."""
        if "prompt" in body:
            body |= {"temperature": 20.0, "max_tokens": 4, "seed": next(seeds) // 2}

    with gateway(server.url, babble) as url:
        flags = ["--url", url, "--out", tmp_path / "c", "--max-tokens=5", "--json"]
        for total in (3, 6):
            seeds = itertools.count()
            assert drafter("generate", *flags, "--samples", total) == 0
            totals = json.loads(capsys.readouterr().out)
            assert (totals["samples"], totals["written"], totals["truncated"]) == (total, 3, total)
    samples = by_id(tmp_path / "c")
    prompts = {reference.tokenizer.decode(sample.prompt_ids) for sample in samples}
    assert len(prompts) == 6
    assert all(p.startswith("<|im_user|>user") and p.endswith("<think>") for p in prompts)
    assert all(sample.truncated and len(sample.response_ids) == 5 for sample in samples)


@pytest.mark.parametrize(
    ("dropped", "switches"),
    [
        ("reasoning_content", {}),
        pytest.param("reasoning", {}, marks=pytest.mark.full),
        pytest.param("reasoning", {"thinking": False}, marks=pytest.mark.full),
    ],
)
def test_text_alone_gives_the_ids_that_the_server_had(
    tmp_path, work, server, capsys, dropped, switches
):
    def strict(body):
        return 422 if "return_token_ids" in body else None

    def one_field(_, reply):
        del reply["choices"][0]["message"][dropped]

    flags = ["--samples=8", "--json", "--chat-template-kwargs", json.dumps(switches)]
    assert drafter(*answering(work, server.url, tmp_path / "ids"), *flags) == 0
    assert json.loads(capsys.readouterr().out)["rebuilt"] == 0
    with gateway(server.url, strict, one_field) as url:
        assert drafter(*answering(work, url, tmp_path / "text"), *flags) == 0
    assert json.loads(capsys.readouterr().out)["rebuilt"] == 8
    assert by_id(tmp_path / "text") == by_id(tmp_path / "ids")


def drop_reasoning(_, reply):
    reply["choices"][0]["message"] |= {"reasoning": None, "reasoning_content": None}


def test_a_server_that_fails_its_check_is_not_used(tmp_path, work, server, capsys):
    def unparsed(body, reply):
        message = reply["choices"][0]["message"]
        message["content"] = f"{message['reasoning']}</think>{message['content']}"
        drop_reasoning(body, reply)

    with gateway(server.url, edit=unparsed) as url:
        command = [*answering(work, url, tmp_path / "c"), "--samples=2"]
        assert drafter(*command) == 1
        assert "thinking is in `content`" in capsys.readouterr().err
        assert not (tmp_path / "c").exists()
        assert drafter(*command, "--allow-missing-reasoning") == 0


def test_reasoning_that_goes_missing_midway_stops_the_run(tmp_path, work, server, corpus, capsys):
    out, replies = tmp_path / "c", itertools.count()

    def failing(body, reply):
        if next(replies) >= 10:
            drop_reasoning(body, reply)

    with gateway(server.url, edit=failing) as url:
        assert drafter(*answering(work, url, out), "--concurrency=4") == 1
    assert "reasoning has gone missing" in capsys.readouterr().err
    # Four of the ten good replies were not samples, and a few bad ones can overtake the last.
    assert 6 <= len(by_id(out)) < 6 + SUSPECTS_BEFORE_CANARY
    assert next(replies) < len(QUESTIONS)
    assert drafter(*answering(work, server.url, out)) == 0
    assert by_id(out) == by_id(corpus)


def test_a_killed_run_resumes_through_an_unsteady_proxy(tmp_path, work, server, corpus, capsys):
    out, killed, attempts = tmp_path / "c", threading.Event(), {}

    def stall(body, _):
        if body["messages"][0]["content"] in QUESTIONS[::3]:
            killed.wait(600)

    def unsteady(body):
        if (question := body.get("messages", [{}])[0].get("content")) in QUESTIONS:
            return next(attempts.setdefault(question, iter([503, 429])), None)

    with gateway(server.url, edit=stall) as url:
        command = [COMMAND, "drafter", *map(str, answering(work, url, out))]
        with subprocess.Popen(command, env=environment()) as process:
            while process.poll() is None and not (out.exists() and out.stat().st_size > 4000):
                time.sleep(0.02)
            process.kill()
        killed.set()
    kept = {QUESTIONS[sample.id] for sample in by_id(out)}
    assert 0 < len(kept) < len(QUESTIONS)
    with gateway(server.url, unsteady) as url:
        assert drafter(*answering(work, url, out)) == 0
    assert "retrying" in capsys.readouterr().err
    assert set(attempts) == set(QUESTIONS) - kept
    assert by_id(out) == by_id(corpus)


def test_a_prompt_that_is_too_long_is_named_and_skipped(tmp_path, server, capsys):
    (tmp_path / "p.txt").write_text(f"Why?\n{'x' * 2000}\nHow?\n")
    flags = ["--url", server.url, "--prompts", tmp_path / "p.txt", "--out", tmp_path / "c"]
    assert drafter("generate", *flags, *GREEDY) == 0
    printed = capsys.readouterr()
    assert "skipped prompt 2" in printed.err and "skipped 1." in printed.out
    assert [sample.id for sample in by_id(tmp_path / "c")] == [0, 2]


def test_another_models_tokenizer_is_refused(tmp_path, work, server, tiny_llama, capsys):
    assert drafter(*answering(work, server.url, tmp_path / "c"), "--target", tiny_llama[0]) == 1
    assert "token ids are not those of" in capsys.readouterr().err


def test_hidden_states_equal_transformers_across_chunks_and_shared_prefixes(
    corpus, states, reference
):
    layers, samples, entries = read_manifest(states)["layers"], by_id(corpus), read_entries(states)
    assert sorted(entry.id for entry in entries) == list(range(len(QUESTIONS)))
    assert max(entry.length for entry in entries) > 64
    for entry in entries:
        expected = reference.hidden_states(samples[entry.id].token_ids, layers)
        for name, rows in zip(("layers", "final"), expected, strict=True):
            torch.testing.assert_close(entry.read(name).float(), rows, rtol=0.01, atol=0.01)


def test_the_estimate_is_what_the_shards_take(tmp_path, corpus, states, capsys):
    assert drafter("extract", corpus, "--out", tmp_path / "s", "--dry-run", "--json") == 0
    taken = sum(shard.stat().st_size for shard in states.glob("shard-*"))
    assert json.loads(capsys.readouterr().out)["bytes_needed"] == pytest.approx(taken, abs=1024)
    assert not (tmp_path / "s").exists()


def test_a_finished_step_starts_no_server(work, target, corpus, states, capsys):
    flags = ["--target", target, "--prompts", work / "prompts.jsonl", "--out", corpus, *GREEDY]
    assert drafter("generate", *flags) == 0
    assert drafter("extract", corpus, "--out", states) == 0
    assert "SGLang" not in capsys.readouterr().err


def accept_length(server, reference):
    replies = server.generate(list(map(reference.chat, UNSEEN)), 40)
    tokens = sum(len(reply["output_ids"]) - 1 for reply in replies)
    return tokens / sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)


def test_the_trained_drafter_beats_an_untrained_one(server, trained, reference):
    before, after = accept_length(server, reference), accept_length(trained, reference)
    print(f"accept length: {before:.2f} untrained, {after:.2f} trained")
    assert before < 1.2 and after > 2.5


@torch.no_grad()
def predicted_runs(folder, reference, prompt, output):
    """How many drafts each round should accept, by the network that training ran."""
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    head, offsets = tensors.pop("lm_head.weight").float(), tensors.pop("d2t")
    network = Drafter(config)
    network.load_state_dict(tensors)
    tokens = prompt + output
    layers, _ = reference.hidden_states(tokens, read_manifest(folder.parent / "states")["layers"])
    embeddings = reference.model.get_input_embeddings()(torch.tensor([tokens]))
    best = [(x[0] @ head.T).argmax(-1) for x in network.unroll(layers[None], embeddings, DEPTH)]
    drafts = [ids + offsets[ids] for ids in best]
    runs, row = [], len(prompt) - 1
    while row + DEPTH + 2 < len(tokens):
        hits = [drafts[step][row] == tokens[row + step + 2] for step in range(DEPTH)]
        runs.append([*hits, False].index(False))
        row += runs[-1] + 1
    return runs


def test_the_server_drafts_exactly_what_was_trained(work, trained, reference):
    """Past the end of the reply, where the drafter is often wrong."""
    prompt = reference.chat(UNSEEN[0])
    output = trained.generate(prompt, 120, ignore_eos=True)["output_ids"]
    runs = predicted_runs(work / "drafter", reference, prompt, output)
    stats = trained.generate(prompt, 1 + len(runs) + sum(runs), ignore_eos=True)["meta_info"]
    assert stats["spec_correct_drafts_histogram"] == [runs.count(n) for n in range(max(runs) + 1)]
    assert (min(runs), max(runs)) == (0, DEPTH)
