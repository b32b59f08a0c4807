"""`drafter generate`: the target invents prompts and answers them.

A drafter is judged on the target's own text, so that is what it should learn from. The target
writes a prompt when its chat template is cut off just where a user's message would begin.
"""

import asyncio
import hashlib
from pathlib import Path
from typing import Any

from sgl_eagle.client import Client, for_each
from sgl_eagle.console import progress
from sgl_eagle.drafter.corpus import CorpusWriter, Sample, read_samples
from sgl_eagle.drafter.formats import exclusive
from sgl_eagle.drafter.settings import GenerateSettings
from sgl_eagle.drafter.target import serve_target, target_model
from sgl_eagle.errors import SglEagleError
from sgl_eagle.launch.options import Options

PROMPT_TOKENS = 128
PROMPT_ATTEMPTS = 50


class _Template:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
            marker = "the user's words go here"
            self.user_turn = self._encode(self._render(marker).partition(marker)[0])
        except (OSError, ValueError) as error:
            raise SglEagleError(f"cannot use the chat template in {folder}: {error}") from None

    def _render(self, message: str) -> str:
        chat = [{"role": "user", "content": message}]
        return self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, message: str) -> list[int]:
        return self._encode(self._render(message))


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class _Writer:
    """Has the target write one sample at a time."""

    def __init__(self, client: Client, template: _Template, settings: GenerateSettings) -> None:
        self._client = client
        self._template = template
        self._settings = settings
        self.seen_prompts: set[int] = set()

    async def _complete(self, ids: list[int], **sampling: Any) -> tuple[Any, bool]:
        """The server's reply, and whether the length limit cut it."""
        body = {"input_ids": ids, "sampling_params": sampling}
        reply = await self._client.post("/generate", body)
        return reply, reply["meta_info"]["finish_reason"]["type"] != "stop"

    async def _invent_prompt(self, number: int) -> list[int]:
        for attempt in range(PROMPT_ATTEMPTS):
            # A prompt that runs into the limit is kept: writing another costs as much as an answer.
            reply, _ = await self._complete(
                self._template.user_turn,
                max_new_tokens=PROMPT_TOKENS,
                temperature=1.0,
                top_p=0.95,
                sampling_seed=_digest(self._settings.seed, number, attempt),
            )
            prompt = self._template.prompt(reply["text"].strip())
            if reply["text"].strip() and _digest(prompt) not in self.seen_prompts:
                self.seen_prompts.add(_digest(prompt))
                return prompt
        raise SglEagleError(f"the model wrote no new prompt in {PROMPT_ATTEMPTS} attempts")

    async def write(self, number: int) -> Sample:
        prompt = await self._invent_prompt(number)
        reply, truncated = await self._complete(
            prompt,
            max_new_tokens=self._settings.max_tokens,
            temperature=self._settings.temperature,
            sampling_seed=_digest(self._settings.seed, number),
        )
        return Sample(number, prompt, reply["output_ids"], truncated)


def generate(target: Options, out: Path, settings: GenerateSettings) -> None:
    """Bring the corpus `out` up to `settings.samples` samples."""
    model = target_model(target)
    template = _Template(model.fetch(weights=False), "--trust-remote-code" in target.rest)
    made_with = {
        "model": model.name,
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "seed": settings.seed,
    }
    with exclusive(out), CorpusWriter(out, made_with) as corpus:
        done = {sample.id: _digest(sample.prompt_ids) for sample in read_samples(out)}
        missing = [number for number in range(settings.samples) if number not in done]
        if not missing:
            return

        async def fill(client: Client) -> None:
            writer = _Writer(client, template, settings)
            writer.seen_prompts.update(done.values())
            with progress("generate", settings.samples, settings.samples - len(missing)) as bar:

                async def add(number: int) -> None:
                    corpus.append(await writer.write(number))
                    bar.update()

                async with client:
                    await for_each(missing, add, settings.concurrency)

        with serve_target(target) as client:
            asyncio.run(fill(client))
