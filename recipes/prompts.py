"""Write the prompt file that the built-in drafter's recipe uses.

    python recipes/prompts.py CORPUS COUNT > prompts.jsonl

A small model invents few stories, roles, puzzles or texts to work on, so these come from the
templates in prompts.toml. Their passages are replies in CORPUS, and their random words are the
tokenizer's, which teaches a drafter to copy from its context.
"""

import argparse
import itertools
import json
import random
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sgl_eagle.datagen.corpus import read_header, read_samples

TEMPLATES = Path(__file__).with_suffix(".toml")
PASSAGES = 200
PASSAGE_TOKENS = 80
# The tokenizer's first ids are function words, and its last ones are rare.
WORD_IDS = range(1000, 20000)
_SLOT = re.compile(r"\{(\w+)(:\w)?\}")


def read_templates() -> dict[str, list[str]]:
    def split(text: str) -> list[str]:
        parts = text.splitlines() if "\n" in text else text.split("|")
        return [part.replace("\\n", "\n") for part in parts]

    return {key: split(text) for key, text in tomllib.loads(TEMPLATES.read_text()).items()}


def prompts(words: Sequence[str], passages: Sequence[str], seed: int = 0) -> Iterator[str]:
    """Different prompts, without end."""
    draw, templates = random.Random(seed), read_templates()
    plain: dict[str, Callable[[], object]] = {
        "word": lambda: draw.choice(words),
        "Word": lambda: draw.choice(words).capitalize(),
        "n": lambda: draw.randint(2, draw.choice((9, 20, 60))),
        "big": lambda: draw.randint(2, 60) * draw.choice((3, 5, 10, 50)),
        "year": lambda: draw.randint(1950, 2024),
        "passage": lambda: draw.choice(passages),
    }

    def expand(text: str, kept: dict[str, str]) -> str:
        def fill(slot: re.Match[str]) -> str:
            key, label = slot.groups()
            if not label or slot[0] not in kept:
                kept[slot[0]] = (
                    str(plain[key]()) if key in plain else expand(draw.choice(templates[key]), kept)
                )
            return kept[slot[0]]

        return _SLOT.sub(fill, text)

    seen = set()
    while True:
        if (prompt := expand("{prompt}", {}).strip()) not in seen:
            seen.add(prompt)
            yield prompt[0].upper() + prompt[1:]


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("count", type=int)
    args = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(read_header(args.corpus)["model"])
    pieces = (tokenizer.decode([token]) for token in WORD_IDS)
    words = [piece[1:] for piece in pieces if re.fullmatch(r" [a-z]{4,}", piece)]
    passages = []
    for sample in itertools.islice(read_samples(args.corpus), PASSAGES):
        text = tokenizer.decode(sample.response_ids[:PASSAGE_TOKENS], skip_special_tokens=True)
        passages.append(text[: text.rfind(".") + 1] or text)
    for prompt in itertools.islice(prompts(words, passages), args.count):
        print(json.dumps({"prompt": prompt}))


if __name__ == "__main__":
    main()
