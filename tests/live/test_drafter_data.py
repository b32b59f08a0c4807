"""generate and extract with servers of their own, on a real model and across ranks."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from sgl_eagle.common.models import Model
from sgl_eagle.datagen.corpus import CorpusWriter, Sample, read_samples
from sgl_eagle.datagen.states import read_entries, read_manifest
from sgl_eagle.launch.options import DEFAULT_MODEL
from support import tiny
from support.gateway import gateway
from support.prompt_files import TOOL, TOOL_TEMPLATE, assistant, call, result, save, user
from support.reference import Reference
from support.servers import serve, sgl_eagle

pytestmark = pytest.mark.full


def drafter(*arguments):
    result = sgl_eagle("drafter", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return json.loads(result.stdout)


def assert_equal_transformers(states, reference, samples):
    layers, entries = read_manifest(states)["layers"], read_entries(states)
    assert sorted(entry.id for entry in entries) == sorted(samples)
    for entry in entries:
        assert entry.read("tokens").tolist() == samples[entry.id]
        expected = reference.hidden_states(samples[entry.id], layers)
        for name, rows in zip(("layers", "final"), expected, strict=True):
            torch.testing.assert_close(entry.read(name).float(), rows, rtol=0.01, atol=0.01)


def test_the_small_model_invents_a_corpus_whose_states_equal_transformers(tmp_path):
    corpus, states = tmp_path / "corpus.jsonl", tmp_path / "states"
    flags = ["--samples=4", "--max-tokens=24"]
    assert drafter("generate", "--target", DEFAULT_MODEL, "--out", corpus, *flags)["samples"] == 4
    samples = {sample.id: sample.token_ids for sample in read_samples(corpus)}
    assert len({tuple(sample.prompt_ids) for sample in read_samples(corpus)}) == 4
    # The system prompt is a shared prefix, which one request at a time would find in the cache.
    assert len({tuple(tokens[:20]) for tokens in samples.values()}) == 1
    flags = ["--chunked-prefill-size=32", "--concurrency=1", "--drafter=builtin"]
    assert drafter("extract", corpus, "--out", states, *flags)["layers"] == [1, 14, 28]
    assert_equal_transformers(states, Reference(Model(DEFAULT_MODEL).fetch()), samples)


def test_kimis_architecture_on_two_ranks_resumes_and_fits_the_context(tmp_path):
    target, corpus, states = tiny.deepseek(tmp_path)[0], tmp_path / "c", tmp_path / "states"
    prompts = [[5] * 70 + prompt for prompt in tiny.prompts(5)] + [[6] * 190, [7] * 300]
    with CorpusWriter(corpus, {"model": str(target)}) as writer:
        for number, prompt in enumerate(prompts):
            writer.append(Sample(number, prompt, tiny.LIVELY * 3, truncated=True))
    # Stock SGLang would take these ids for inputs, in this family alone.
    command = ["extract", corpus, "--out", states, "--layers=0,2,3", "--context-length=200"]
    assert drafter(*command, "--samples=2")["samples"] == 2
    totals = drafter(*command, "--tp-size=2", "--chunked-prefill-size=64")
    assert (totals["samples"], totals["shortened"], totals["skipped"]) == (5, 1, 1)
    samples = {s.id: s.token_ids[:194] for s in read_samples(corpus) if s.id < 6}
    assert_equal_transformers(states, Reference(target), samples)


def test_tools_are_in_the_stored_prompt_with_or_without_the_servers_ids(tmp_path, tiny_llama):
    target = shutil.copytree(tiny_llama[0], tmp_path / "target")
    tokenizer = AutoTokenizer.from_pretrained(target)
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.save_pretrained(target)
    messages = [user("When?"), assistant(None, tool_calls=[call("c")]), result("c", "09:30")]
    prompts = save(tmp_path / "p.parquet", [{"chat": messages, "tools": [TOOL]}])
    flags = ["--prompts", prompts, "--prompt-column=chat", "--allow-missing-reasoning"]

    def hide_ids(_, reply):
        reply["choices"][0] = {"message": assistant("Early."), "finish_reason": "stop"}
        reply["usage"]["completion_tokens"] = len("Early.")

    with serve(tmp_path, target) as server, gateway(server.url, edit=hide_ids) as proxy:
        for rebuilt, url in enumerate([server.url, proxy]):
            out = tmp_path / f"corpus-{rebuilt}"
            totals = drafter("generate", "--url", url, "--out", out, "--max-tokens=8", *flags)
            (sample,) = read_samples(out)
            assert totals["rebuilt"] == rebuilt
            assert tokenizer.decode(sample.prompt_ids) == (
                "tool clock<|end|><|user|>When?<|end|><|assistant|>clock in UTC<|end|>"
                "<|tool|>09:30<|end|><|assistant|>"
            )
