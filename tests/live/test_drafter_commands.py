"""generate, extract, train and serve, in a chain, on a tiny model."""

import json

import pytest
import torch
from safetensors.torch import load_file

from sgl_eagle.drafter.corpus import read_samples
from sgl_eagle.drafter.network import Drafter
from sgl_eagle.drafter.states import read_entries, read_manifest
from support.reference import Reference
from support.servers import serve, sgl_eagle

DEPTH = 3


def drafter(*arguments):
    result = sgl_eagle("drafter", *arguments)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture(scope="module")
def work(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("drafter")
    corpus, states = folder / "corpus.jsonl", folder / "states"
    drafter(
        "generate", "--target", tiny_llama[0], "--out", corpus, "--samples=40", "--max-tokens=40"
    )
    drafter("extract", corpus, "--out", states, "--chunked-prefill-size=64")
    drafter("train", states, "--out", folder / "drafter", "--vocabulary=16", "--batch-tokens=512")
    return folder


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return Reference(tiny_llama[0])


def test_the_target_writes_distinct_prompts_in_its_chat_template(work, reference):
    samples = list(read_samples(work / "corpus.jsonl"))
    assert sorted(sample.id for sample in samples) == list(range(40))
    prompts = {reference.tokenizer.decode(sample.prompt_ids) for sample in samples}
    assert len(prompts) == 40
    assert all(p.startswith("<|user|>") and p.endswith("<|end|><|assistant|>") for p in prompts)
    assert all(sample.truncated == (len(sample.response_ids) == 40) for sample in samples)


def test_hidden_states_equal_transformers_across_prefill_chunks(work, reference):
    layers = read_manifest(work / "states")["layers"]
    samples = {sample.id: sample for sample in read_samples(work / "corpus.jsonl")}
    entries = read_entries(work / "states")
    assert sorted(entry.id for entry in entries) == sorted(samples)
    for entry in entries:
        assert entry.length > 64
        expected = reference.hidden_states(samples[entry.id].token_ids, layers)
        for name, rows in zip(("layers", "final"), expected, strict=True):
            torch.testing.assert_close(entry.read(name).float(), rows, rtol=0.01, atol=0.01)


def test_a_finished_step_starts_no_server_and_a_drafter_is_never_overwritten(work, tiny_llama):
    again = drafter("extract", work / "corpus.jsonl", "--out", work / "states")
    assert "SGLang" not in again.stderr
    refused = sgl_eagle("drafter", "train", work / "states", "--out", work / "drafter")
    assert (refused.returncode, "is not empty" in refused.stderr) == (1, True)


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


def test_the_server_drafts_exactly_what_was_trained(work, reference, tiny_llama):
    prompt = next(read_samples(work / "corpus.jsonl")).prompt_ids
    with serve(work, tiny_llama[0], "--drafter", work / "drafter", "--speculation=on") as server:
        output = server.generate(prompt, 200)["output_ids"]
        runs = predicted_runs(work / "drafter", reference, prompt, output)
        stats = server.generate(prompt, 1 + len(runs) + sum(runs))["meta_info"]
    assert stats["spec_correct_drafts_histogram"] == [runs.count(n) for n in range(max(runs) + 1)]
    assert max(runs) == DEPTH
