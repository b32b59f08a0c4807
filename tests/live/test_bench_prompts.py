"""The sweep's prompt files serve `drafter generate` too."""

import pytest

from sgl_eagle.drafter.corpus import read_samples
from support.reference import Reference
from support.servers import sgl_eagle


@pytest.mark.full
def test_the_target_answers_a_file_of_prompts(tmp_path, tiny_llama):
    prompts, corpus = tmp_path / "prompts.jsonl", tmp_path / "corpus.jsonl"
    prompts.write_text('{"turns": ["Why?"]}\r\n\r\n{"prompt": "How?"}\r\n', "utf-16")
    generate = ["drafter", "generate", "--target", tiny_llama[0], "--out", corpus, "--max-tokens=8"]
    result = sgl_eagle(*generate, "--prompts", prompts)
    assert result.returncode == 0, result.stderr
    decode = Reference(tiny_llama[0]).tokenizer.decode
    assert {sample.id: decode(sample.prompt_ids) for sample in read_samples(corpus)} == {
        0: "<|user|>Why?<|end|><|assistant|>",
        1: "<|user|>How?<|end|><|assistant|>",
    }
    assert "was begun with prompts" in sgl_eagle(*generate).stderr
