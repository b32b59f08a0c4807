"""transformers, as the judge of what a server wrote."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sgl_eagle.kernels.sample import sample_reference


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

    @torch.no_grad()
    def hidden_states(self, tokens, layers):
        """The outputs of `layers` side by side, and what the head reads."""
        states = self.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer + 1][0] for layer in layers], -1), states[-1][0]

    def assert_greedy(self, prompt, reply):
        """Every token is the best one, or ties with it to within float32's rounding."""
        output = reply["output_ids"]
        logits = self.logits(prompt, output)
        gaps = logits.max(-1).values - logits[range(len(output)), output]
        assert gaps.max() < 1e-3, (
            f"token {gaps.argmax()} of {output} is {gaps.max()} below the best"
        )
        if logprobs := reply["meta_info"].get("output_token_logprobs"):
            expected = logits.log_softmax(-1)[range(len(output)), output]
            served = torch.tensor([entry[0] for entry in logprobs])
            torch.testing.assert_close(served, expected, atol=1e-3, rtol=0)

    def draws(
        self, prompt, output, *, sampling_seed, temperature, top_k=1 << 30, top_p=1.0, min_p=0.0
    ):
        """What one draw per position gives after each prefix of the output."""
        return sample_reference(
            self.logits(prompt, output),
            torch.tensor([temperature]),
            torch.tensor([top_k], dtype=torch.int32),
            torch.tensor([top_p]),
            torch.tensor([min_p]),
            torch.tensor([sampling_seed]),
            torch.arange(len(output)) + len(prompt),
        ).tolist()
