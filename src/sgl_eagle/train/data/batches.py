"""Batches of samples, read from the shards as they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sgl_eagle.datagen.states import Entry
from sgl_eagle.train.data.draft_mask import DraftMask


@dataclass(frozen=True)
class Batch:
    """Packed samples: end to end with no padding, one row per token."""

    entries: Sequence[Entry]
    tokens: Tensor  # [rows]
    layers: Tensor  # [rows, layers * hidden]: the target's auxiliary hidden states
    final: Tensor  # [rows, hidden]: the input of the target's LM head

    def drafts(self) -> DraftMask:
        """A draft after each response token. The first begins at the prompt's last row."""
        lengths = [entry.length for entry in self.entries]
        first_rows = [entry.prompt_length - 1 for entry in self.entries]
        return DraftMask(lengths, first_rows, self.tokens.device)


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


def load(entries: Sequence[Entry], device: torch.device) -> Batch:
    def joined(name: str) -> Tensor:
        return torch.cat([entry.read(name) for entry in entries]).to(device)

    return Batch(entries, joined("tokens").long(), joined("layers"), joined("final"))


def with_noise(batch: Batch, level: float, seed: int) -> Batch:
    """Add uniform noise, with a standard deviation of `level` times each state's median magnitude.

    A few outlier channels are hundreds of times as large as the rest, and would dominate a mean.
    """
    if not level:
        return batch
    layers, device = batch.layers.unflatten(1, (-1, batch.final.shape[1])), batch.layers.device
    median = layers[..., :: max(1, layers.shape[-1] // 32)].abs().float().median(-1, True).values
    generator = torch.Generator(device).manual_seed(seed)
    noise = torch.empty(layers.shape, device=device).uniform_(-1, 1, generator=generator)
    noisy = noise.mul_(3**0.5 * level * median).add_(layers)
    return replace(batch, layers=noisy.flatten(1))


def token_counts(entries: Sequence[Entry], vocabulary: int) -> Tensor:
    """How often each token occurs in the responses."""
    counts = torch.zeros(vocabulary, dtype=torch.long)
    for entry in entries:
        response = entry.read("tokens")[entry.prompt_length :].long()
        counts.index_add_(0, response, torch.ones_like(response))
    return counts


def frequent_tokens(entries: Sequence[Entry], vocabulary: int, count: int) -> Tensor:
    """The ids of the `count` tokens most common in responses, in order of id.

    Among equally rare tokens the lower id wins: a tokenizer numbers its merges by frequency.
    """
    counts = token_counts(entries, vocabulary)
    return counts.argsort(descending=True, stable=True)[:count].sort().values
