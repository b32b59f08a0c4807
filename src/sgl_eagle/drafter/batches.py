"""Training batches, read from the shards as they are needed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sgl_eagle.drafter.states import Entry

# Samples are sorted by length within pools of this many: little padding, new batches each epoch.
_POOL = 256


@dataclass(frozen=True)
class Batch:
    """Samples padded on the right: [batch, length, ...]."""

    tokens: Tensor
    layers: Tensor
    final: Tensor
    in_response: Tensor


def group(entries: Sequence[Entry], tokens: int, shuffle: random.Random) -> list[list[Entry]]:
    """Every entry once, in batches of at most `tokens` padded tokens (or one longer sample)."""
    order = shuffle.sample(entries, len(entries))
    batches: list[list[Entry]] = []
    for start in range(0, len(order), _POOL):
        batches.append([])
        for entry in sorted(order[start : start + _POOL], key=lambda entry: entry.length):
            if batches[-1] and (len(batches[-1]) + 1) * entry.length > tokens:
                batches.append([])
            batches[-1].append(entry)
    return shuffle.sample(batches, len(batches))


def load(entries: Sequence[Entry], device: torch.device) -> Batch:
    def padded(rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True).to(device)

    return Batch(
        tokens=padded([entry.read("tokens").long() for entry in entries]),
        layers=padded([entry.read("layers") for entry in entries]),
        final=padded([entry.read("final") for entry in entries]),
        in_response=padded([torch.arange(e.length) >= e.prompt_length for e in entries]),
    )


def frequent_tokens(entries: Sequence[Entry], vocabulary: int, count: int) -> Tensor:
    """The ids of the `count` tokens most common in responses, in order of id.

    Among equally rare tokens the lower id wins: a tokenizer numbers its merges by frequency.
    """
    uses = torch.zeros(vocabulary, dtype=torch.long)
    for entry in entries:
        response = entry.read("tokens")[entry.prompt_length :].long()
        uses.index_add_(0, response, torch.ones_like(response))
    return uses.argsort(descending=True, stable=True)[:count].sort().values
