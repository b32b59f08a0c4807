"""`drafter eval`: what a server would accept of a drafter's drafts, from stored hidden states."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch.nn import functional

from sgl_eagle.checkpoint.builtin import builtin_drafter
from sgl_eagle.checkpoint.layouts import LAYER_IDS, section
from sgl_eagle.checkpoint.writer import fetch_shared_tensors
from sgl_eagle.common.console import progress, say
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.models import Model, read_config
from sgl_eagle.datagen.states import Entry
from sgl_eagle.launch.options import BUILTIN_DRAFTER
from sgl_eagle.train.acceptance import AcceptanceCounts
from sgl_eagle.train.data import batches
from sgl_eagle.train.data.dataset import StatesFolder, read_sources
from sgl_eagle.train.distributed import local_device
from sgl_eagle.train.loss import rows_at_once
from sgl_eagle.train.model.draft_model import DraftModel, arithmetic, load_drafter

_BATCH_TOKENS = 2048
_TARGET_KEYS = ("hidden_size", "vocab_size", "num_attention_heads", "max_position_embeddings")


def fetch_target(name: str | None, sources: Sequence[StatesFolder]) -> Path:
    folder = fetch_shared_tensors(Model(name or sources[0].model, "target"))
    config = read_config(folder)
    if missing := [key for key in _TARGET_KEYS if type(config.get(key)) is not int]:
        raise SglEagleError(f"the target's config in {folder} has no {', '.join(missing)}")
    for source in sources:
        source.check_target(config, folder)
    return folder


def fetch_drafter(
    name: str, target: Path, states: StatesFolder, convention: str | None
) -> DraftModel:
    folder = builtin_drafter(target) if name == BUILTIN_DRAFTER else Model(name, "drafter").fetch()
    drafter = load_drafter(folder, target, convention)
    if (layers := drafter.network.config["eagle_config"][LAYER_IDS]) != states.layers:
        raise SglEagleError(
            f"{name} reads the outputs of layers {layers}, but {states.folder} holds those of "
            f"{states.layers}. Run `sgl-eagle drafter extract` with --drafter {name}."
        )
    return drafter


@torch.no_grad()
def measure(drafter: DraftModel, groups: Iterable[Sequence[Entry]], depth: int) -> AcceptanceCounts:
    """A draft that has missed is worth nothing further, so each step may read the text's token."""
    head, acceptance = drafter.head, AcceptanceCounts(depth)
    for entries in groups:
        batch = batches.load(entries, head.device)
        drafts, following = batch.drafts(), batch.tokens.roll(-1)
        runs = torch.zeros_like(batch.tokens)  # by the row of the token that a draft follows
        with drafter.precision():
            for output in drafter.unroll(batch, drafts, depth):
                parts = output.split(rows_at_once(head))
                best = torch.cat([functional.linear(x, head).max(-1).indices for x in parts])
                hit = drafter.token_ids[best] == following[drafts.reads]
                runs[drafts.rows + 1] += hit
                drafts.keep(hit)
        lengths = [entry.length for entry in entries]
        known = torch.isin(batch.tokens, drafter.token_ids).split(lengths)
        for entry, own, draftable in zip(entries, runs.split(lengths), known, strict=True):
            start = entry.prompt_length
            acceptance.add(start, own[start:].tolist(), int(draftable[start:].sum()))
    return acceptance


def evaluate(
    name: str, states: Sequence[Path], target: str | None, depth: int, convention: str | None
) -> AcceptanceCounts:
    sources = read_sources(states)
    drafter = fetch_drafter(name, fetch_target(target, sources), sources[0], convention)
    config = drafter.network.config
    for source in sources:
        if source.fingerprint in section(section(config, "training"), "trained_on"):
            say(f"warning: it was trained on {source.folder}, so new text will be accepted less")
    device = local_device()
    drafter.to(device, arithmetic(device))
    entries = [entry for source in sources for entry in source.entries]
    with progress("eval", len(entries)) as bar:

        def counted() -> Iterator[list[Entry]]:
            for group in batches.pack(entries, _BATCH_TOKENS):
                yield group
                bar.update(len(group))

        acceptance = measure(drafter, counted(), depth)
    if not acceptance.accept_length:
        raise SglEagleError("every response is one token long, so there is nothing to draft")
    return acceptance
