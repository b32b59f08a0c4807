"""`drafter eval`: what a server would accept of a drafter's drafts, from stored hidden states."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch.nn import functional

from sgl_eagle.checkpoint.layouts import section
from sgl_eagle.common.console import progress, say
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.datagen.states import Entry
from sgl_eagle.train.acceptance import AcceptanceCounts
from sgl_eagle.train.data import batches
from sgl_eagle.train.data.dataset import read_folders
from sgl_eagle.train.distributed import local_device
from sgl_eagle.train.inputs import fetch_drafter, fetch_target
from sgl_eagle.train.loss import logit_chunk_size
from sgl_eagle.train.model.draft_model import DraftModel

_BATCH_TOKENS = 2048


@torch.no_grad()
def count_acceptance(
    drafter: DraftModel, groups: Iterable[Sequence[Entry]], depth: int
) -> AcceptanceCounts:
    """Count accepted drafts. Teacher forcing is exact here, as a chain ends at its first miss."""
    head, acceptance = drafter.head, AcceptanceCounts(depth)
    for entries in groups:
        batch = batches.load(entries, head.device)
        drafts, next_tokens = batch.drafts(), batch.tokens.roll(-1)
        matches = torch.zeros_like(batch.tokens)  # indexed by the token that the drafts follow
        with drafter.autocast():
            for output in drafter.unroll(batch, drafts, depth):
                chunks = output.split(logit_chunk_size(head))
                best = torch.cat([functional.linear(x, head).max(-1).indices for x in chunks])
                hit = drafter.token_ids[best] == next_tokens[drafts.reads]
                matches[drafts.rows + 1] += hit
                drafts.keep(hit)
        lengths = [entry.length for entry in entries]
        known = torch.isin(batch.tokens, drafter.token_ids).split(lengths)
        for entry, matched, draftable in zip(entries, matches.split(lengths), known, strict=True):
            start = entry.prompt_length
            acceptance.add(start, matched[start:].tolist(), int(draftable[start:].sum()))
    return acceptance


def evaluate(
    name: str, states: Sequence[Path], target: str | None, depth: int, convention: str | None
) -> AcceptanceCounts:
    sources = read_folders(states)
    drafter = fetch_drafter(name, fetch_target(target, sources), sources[0], convention)
    config = drafter.network.config
    for source in sources:
        if source.fingerprint in section(section(config, "training"), "trained_on"):
            say(f"warning: it was trained on {source.folder}, so new text will be accepted less")
    drafter.to(local_device())
    entries = [entry for source in sources for entry in source.entries]
    with progress("eval", len(entries)) as bar:

        def counted() -> Iterator[list[Entry]]:
            for group in batches.pack(entries, _BATCH_TOKENS):
                yield group
                bar.update(len(group))

        acceptance = count_acceptance(drafter, counted(), depth)
    if not acceptance.accept_length:
        raise SglEagleError("every response is one token long, so there is nothing to draft")
    return acceptance
