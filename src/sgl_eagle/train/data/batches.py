"""Batches of samples, read from the shards as they are needed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_eagle.datagen.states import Entry
from sgl_eagle.train.data.draft_mask import DraftMask


@dataclass(frozen=True)
class Batch:
    """Samples end to end, with no padding: one row per token."""

    entries: Sequence[Entry]
    tokens: Tensor
    layers: Tensor
    final: Tensor

    def drafts(self) -> DraftMask:
        """A draft after each token of each response. The prompt's last row reads the first."""
        lengths = [entry.length for entry in self.entries]
        firsts = [entry.prompt_length - 1 for entry in self.entries]
        return DraftMask(lengths, firsts, self.tokens.device)


def pack(entries: Sequence[Entry], tokens: int) -> list[list[Entry]]:
    """The entries in order, in batches of at most `tokens` (or of one longer sample)."""
    batches: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if entry.length > room:
            batches.append([])
            room = tokens
        batches[-1].append(entry)
        room -= entry.length
    return batches


def group(entries: Sequence[Entry], tokens: int, shuffle: random.Random) -> list[list[Entry]]:
    return pack(shuffle.sample(entries, len(entries)), tokens)


def load(entries: Sequence[Entry], device: torch.device) -> Batch:
    def joined(name: str) -> Tensor:
        return torch.cat([entry.read(name) for entry in entries]).to(device)

    return Batch(entries, joined("tokens").long(), joined("layers"), joined("final"))


def token_uses(entries: Sequence[Entry], vocabulary: int) -> Tensor:
    """How often each token occurs in the responses."""
    uses = torch.zeros(vocabulary, dtype=torch.long)
    for entry in entries:
        response = entry.read("tokens")[entry.prompt_length :].long()
        uses.index_add_(0, response, torch.ones_like(response))
    return uses


def frequent_tokens(entries: Sequence[Entry], vocabulary: int, count: int) -> Tensor:
    """The ids of the `count` tokens most common in responses, in order of id.

    Among equally rare tokens the lower id wins: a tokenizer numbers its merges by frequency.
    """
    uses = token_uses(entries, vocabulary)
    return uses.argsort(descending=True, stable=True)[:count].sort().values
