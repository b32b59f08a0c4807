"""transformers, as the judge of what a server wrote."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from sgl_eagle.kernels.sample import sample_reference


class _Ties(TorchFunctionMode):
    """Finds each top-k of keys or experts that rounding decides, and decides one the other way."""

    def __init__(self, flipped=None):
        super().__init__()
        self.found, self._flipped = 0, flipped

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function not in (torch.topk, torch.Tensor.topk):
            return function(*args, **kwargs)
        scores, k = args[0].clone(), kwargs.get("k") or args[1]
        if k < scores.shape[-1]:
            best, picks = scores.topk(k + 1)
            for row in (best[..., k - 1] - best[..., k] < 1e-5).nonzero().tolist():
                if self.found == self._flipped:
                    scores[(*row, picks[(*row, k - 1)])] = -torch.inf
                self.found += 1
        return function(scores, *args[1:], **kwargs)


class Reference:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def chat(self, message):
        chat = [{"role": "user", "content": message}]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    @torch.no_grad()
    def logits(self, prompt, output):
        """The logits that each output token was drawn from."""
        return self.model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[
            0
        ]

    def _judge(self, prompt, output, verdict, agrees):
        """`verdict` of the logits. One tie inside the model may go either way, if that agrees."""
        if agrees(first := verdict(self.logits(prompt, output))):
            return first
        with _Ties() as ties:
            self.logits(prompt, output)
        for tie in range(ties.found):
            with _Ties(tie):
                logits = self.logits(prompt, output)
            if agrees(other := verdict(logits)):
                return other
        return first

    @torch.no_grad()
    def hidden_states(self, tokens, layers):
        """The outputs of `layers` side by side, and what the head reads."""
        states = self.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer + 1][0] for layer in layers], -1), states[-1][0]

    def assert_greedy(self, prompt, reply):
        """Every token is the best one, or ties with it to within float32's rounding."""
        output = reply["output_ids"]
        served = [entry[0] for entry in reply["meta_info"].get("output_token_logprobs") or ()]

        def fault(logits):
            gaps = logits.max(-1).values - logits[range(len(output)), output]
            if not gaps.max() < 1e-3:
                return f"token {gaps.argmax()} of {output} is {gaps.max()} below the best"
            expected = logits.log_softmax(-1)[range(len(output)), output].tolist()
            if served and served != pytest.approx(expected, abs=1e-3, rel=0):
                return f"the logprobs are {served}, not {expected}"
            return None

        found = self._judge(prompt, output, fault, lambda found: found is None)
        assert found is None, found

    def draws(
        self, prompt, output, *, sampling_seed, temperature, top_k=1 << 30, top_p=1.0, min_p=0.0
    ):
        """What one draw per position gives after each prefix of the output."""

        def draw(logits):
            return sample_reference(
                logits,
                torch.tensor([temperature]),
                torch.tensor([top_k], dtype=torch.int32),
                torch.tensor([top_p]),
                torch.tensor([min_p]),
                torch.tensor([sampling_seed]),
                torch.arange(len(output)) + len(prompt),
            ).tolist()

        return self._judge(prompt, output, draw, lambda drawn: drawn == output)
