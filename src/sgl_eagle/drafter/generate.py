"""`drafter generate`: the target answers the prompts of a file, or ones that it invents.

A drafter is judged on the target's own text, so that is what it should learn from. The target
writes a prompt when its chat template is cut off just where a user's message would begin.
"""

import asyncio
import hashlib
import itertools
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
from sgl_eagle.prompts import Prompt, read_prompts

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
            self.user_turn = self._encode(self._render(_from_user(marker)).partition(marker)[0])
        except (OSError, ValueError) as error:
            raise SglEagleError(f"cannot use the chat template in {folder}: {error}") from None

    def _render(self, chat: Prompt) -> str:
        return self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, chat: Prompt) -> list[int]:
        return self._encode(self._render(chat))


def _from_user(message: str) -> Prompt:
    return [{"role": "user", "content": message}]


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
            prompt = self._template.prompt(_from_user(reply["text"].strip()))
            if reply["text"].strip() and _digest(prompt) not in self.seen_prompts:
                self.seen_prompts.add(_digest(prompt))
                return prompt
        raise SglEagleError(f"the model wrote no new prompt in {PROMPT_ATTEMPTS} attempts")

    async def write(self, number: int, given: Prompt | None) -> Sample:
        prompt = self._template.prompt(given) if given else await self._invent_prompt(number)
        reply, truncated = await self._complete(
            prompt,
            max_new_tokens=self._settings.max_tokens,
            temperature=self._settings.temperature,
            sampling_seed=_digest(self._settings.seed, number),
        )
        return Sample(number, prompt, reply["output_ids"], truncated)


def _survey(prompts: Path) -> tuple[int, str]:
    """How many prompts there are, and their digest. A bad line stops the run before it starts."""
    count, whole = 0, hashlib.sha256()
    for prompt in read_prompts(prompts):
        count += 1
        whole.update(repr(prompt).encode())
    return count, whole.hexdigest()[:16]


def generate(
    target: Options, out: Path, settings: GenerateSettings, prompts: Path | None = None
) -> None:
    """Bring the corpus `out` up to `settings.samples` samples, or to the end of `prompts`."""
    if prompts and prompts.exists() and not prompts.is_file():
        raise SglEagleError(f"--prompts {prompts} must be a plain file, since it is read twice")
    available, digest = _survey(prompts) if prompts else (settings.samples, None)
    total = min(settings.samples, available)
    model = target_model(target)
    template = _Template(model.fetch(weights=False), "--trust-remote-code" in target.rest)
    made_with = {
        "model": model.name,
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "seed": settings.seed,
        "prompts": digest,
    }
    with exclusive(out), CorpusWriter(out, made_with) as corpus:
        done = {sample.id: _digest(sample.prompt_ids) for sample in read_samples(out)}
        finished = sum(number < total for number in done)
        if finished == total:
            return
        given = read_prompts(prompts) if prompts else itertools.repeat(None)
        missing = (job for job in zip(range(total), given, strict=False) if job[0] not in done)

        async def fill(client: Client) -> None:
            writer = _Writer(client, template, settings)
            writer.seen_prompts.update(done.values())
            with progress("generate", total, finished) as bar:

                async def add(job: tuple[int, Prompt | None]) -> None:
                    corpus.append(await writer.write(*job))
                    bar.update()

                async with client:
                    await for_each(missing, add, settings.concurrency)

        with serve_target(target) as client:
            asyncio.run(fill(client))
