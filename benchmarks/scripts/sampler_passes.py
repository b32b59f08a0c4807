"""Count how many times over the sampler reads a row of logits, under Triton's interpreter.

TRITON_INTERPRET=1 python benchmarks/scripts/sampler_passes.py
"""

import statistics
import sys
from functools import partial
from itertools import product
from typing import Any

import torch
import triton
from transformers import AutoModelForCausalLM, AutoTokenizer

from sgl_eagle.bench.sweep.workload import choose_prompts
from sgl_eagle.common.columns import in_columns
from sgl_eagle.kernels.sample import NO_TOP_K, example_arguments, example_logits, sample
from sgl_eagle.kernels.support.noise import gumbel_reference, noise_key_reference, uniform_reference
from sgl_eagle.kernels.support.offline import count_passes
from sgl_eagle.launch.options import DEFAULT_MODEL

ROWS, VOCABULARY = 64, 163_840
SETTINGS = {
    "T 0.6, top-p 0.95": (0.6, NO_TOP_K, 0.95, 0.0),
    "T 1, top-p 0.95": (1.0, NO_TOP_K, 0.95, 0.0),
    "T 1": (1.0, NO_TOP_K, 1.0, 0.0),
    "T 1, top-k 50": (1.0, 50, 1.0, 0.0),
    "T 1, top-p 0.001": (1.0, NO_TOP_K, 0.001, 0.0),
}


def model_logits() -> torch.Tensor:
    """From the default model's own replies to the sweep's first prompts."""
    tokenizer: Any = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    rows: list[torch.Tensor] = []
    for prompt in choose_prompts(None, 0)[0][: ROWS // 16]:
        inputs = tokenizer.apply_chat_template(
            prompt.messages, add_generation_prompt=True, return_tensors="pt"
        )
        options = {"max_new_tokens": 16, "output_logits": True, "return_dict_in_generate": True}
        rows += model.generate(**inputs, **options).logits
    return torch.cat(rows)


def biased_logits(rows: int) -> torch.Tensor:
    """The worst case, which takes knowing the seed: a token with more noise has a lower logit."""
    *_, seeds, positions = example_arguments(torch.zeros(rows, 1), [SETTINGS["T 1"]])
    keys = noise_key_reference(seeds, positions)
    return -0.01 * gumbel_reference(uniform_reference(keys[:, None], torch.arange(VOCABULARY)))


def main() -> None:
    if not triton.knobs.runtime.interpret:
        sys.exit("Only the interpreter can count reads. Set TRITON_INTERPRET=1.")
    sources = {
        "SmolLM2-135M": model_logits(),
        "power law": example_logits(ROWS, VOCABULARY, torch.device("cpu")),
        "all equal": torch.zeros(ROWS // 4, VOCABULARY),
        "against the noise": biased_logits(2),
    }
    lines = []
    for (source, logits), (name, settings) in product(sources.items(), SETTINGS.items()):
        counts = []
        for position, row in enumerate(logits.split(1)):
            arguments = example_arguments(row.clone(), [settings])
            counts.append(count_passes(partial(sample, *arguments, position), arguments[0]))
        lines.append([source, name, f"{statistics.mean(counts):.2f}", f"{max(counts):.2f}"])
    print(in_columns(["logits", "settings", "mean passes", "most"], lines))


if __name__ == "__main__":
    main()
