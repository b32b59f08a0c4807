"""`drafter train`: teach a drafter the target's next-token distribution, several steps ahead."""

import contextlib
import ctypes
import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from sgl_eagle.checkpoint.vocabulary import HEAD
from sgl_eagle.checkpoint.writer import target_tensor
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.formats import exclusive
from sgl_eagle.common.models import read_config
from sgl_eagle.train import resume
from sgl_eagle.train.data import batches
from sgl_eagle.train.data.dataset import Dataset, read_sources
from sgl_eagle.train.distributed import Ranks, join_ranks
from sgl_eagle.train.evaluate import fetch_drafter, fetch_target
from sgl_eagle.train.model.copy_heads import add_copy_heads
from sgl_eagle.train.model.draft_model import DraftModel, arithmetic, new_drafter
from sgl_eagle.train.settings import DEFAULT_VOCABULARY, TrainSettings
from sgl_eagle.train.trainer import Trainer

# These may change when a run is resumed, as may the number of ranks.
_FREE = ("checkpoint_minutes", "accumulate")
# The tokens that copy heads are fitted to.
_FITTED_BATCH, _FITTED_BATCHES = 4096, 32


@dataclass(frozen=True)
class _Job:
    states: Sequence[Path]
    mix: Sequence[float]
    out: Path
    settings: TrainSettings
    target: str | None
    init: str | None
    convention: str | None


def _reuse_freed_memory() -> None:
    """glibc maps each large tensor afresh, and the page faults are a fifth of a step on a CPU."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def _first_drafter(job: _Job, target: Path, data: Dataset, notes: list[str]) -> DraftModel:
    settings, layers = job.settings, data.sources[0].layers

    def vocabulary() -> torch.Tensor:
        size, count = read_config(target)["vocab_size"], settings.vocabulary or DEFAULT_VOCABULARY
        return batches.frequent_tokens(data.all_training, size, count)

    if job.init is None:
        torch.manual_seed(settings.seed)
        return new_drafter(target, layers, vocabulary(), settings.mlp_width)
    drafter = fetch_drafter(job.init, target, data.sources[0], job.convention)
    if settings.vocabulary:
        head, ids = target_tensor(target, HEAD), drafter.token_ids
        if ids.max() >= len(head) or not head[ids].to(drafter.head).equal(drafter.head):
            raise SglEagleError(
                f"{job.init} has a head of its own, with no rows for other tokens. "
                "Drop --vocabulary."
            )
        drafter.cut_head(head, vocabulary())
    if drafter.network.window:
        drafter.network.window = None
        notes.append(
            f"{job.init} has a sliding window. The result learns to see the whole context."
        )
    if extras := drafter.beyond_stock():
        notes.append(
            f"like {job.init}, the result has {', '.join(extras)}, which stock SGLang ignores. "
            "Serve it with sgl-eagle."
        )
    return drafter


def _fingerprint(drafter: DraftModel, with_network: bool) -> str:
    """Random weights are left out: a seed need not give the same ones on another machine."""
    tensors = [drafter.token_ids, drafter.head[:64], drafter.embedding[:64]]
    tensors += drafter.network.parameters() if with_network else []
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def _train(job: _Job, ranks: Ranks) -> list[float]:
    settings, out = job.settings, job.out
    sources = read_sources(job.states)
    data = Dataset(sources, job.mix, settings.held_out, settings.max_length)
    target = fetch_target(job.target, sources)
    notes = [f"{data.cut} samples are cut to --max-length"] if data.cut else []
    drafter = _first_drafter(job, target, data, notes)
    recipe = {**asdict(settings), "mix": list(job.mix)}
    run = {
        "states": [source.fingerprint for source in sources],
        **{name: value for name, value in recipe.items() if name not in _FREE},
        "start": _fingerprint(drafter, with_network=job.init is not None),
    }
    if any(other != run for other in ranks.gather(run)):
        raise SglEagleError("the ranks were given different data, models or flags")
    state = ranks.on_first(lambda: resume.read_state(out, run))

    drafter.to(ranks.device, arithmetic(ranks.device))
    if settings.copy_heads:
        groups = data.epoch(0, settings.seed, _FITTED_BATCH)[:_FITTED_BATCHES]
        sample = (batches.load(group, ranks.device) for group in groups)
        add_copy_heads(drafter, settings.copy_heads, sample, settings.seed)
    trainer = Trainer(drafter, target_tensor(target, HEAD), data, settings, ranks)
    if state:
        trainer.restore(state)
        notes.append(f"resuming after step {trainer.position.steps}")
    elif ranks.count > 1:
        trainer.restore(ranks.on_first(trainer.state))
    del state
    for note in notes if ranks.rank == 0 else ():
        say(note)

    def record() -> dict[str, Any]:
        at = trainer.position
        return recipe | {
            "vocabulary": len(drafter.head),
            "init": job.init and Path(job.init).name,
            "ranks": ranks.count,
            "trained_on": {
                source.fingerprint: len(entries)
                for source, entries in zip(sources, data.training, strict=True)
                if entries
            },
            "samples": sum(len(source.entries) for source in sources),
            "tokens": sum(entry.length for source in sources for entry in source.entries),
            "steps": at.steps,
            "tokens_seen": at.tokens,
            "minutes": round(at.seconds / 60, 2),
        }

    def checkpoint() -> None:
        resume.write_state(out, run, trainer.state())
        drafter.write(out / resume.FOLDER, record())

    _reuse_freed_memory()
    report_first = job.init is not None and trainer.position.steps == 0
    acceptance = trainer.fit(lambda: ranks.on_first(checkpoint), report_first)
    result = {
        "held_out_acceptance": [round(share, 4) for share in acceptance.by_position],
        "held_out_accept_length": round(acceptance.accept_length, 4),
    }

    def finish() -> None:
        # The state outlives the writing of the drafter, so a kill in between loses nothing.
        resume.write_state(out, run, trainer.state())
        drafter.write(out, record() | result)
        resume.remove_state(out)

    ranks.on_first(finish)
    return acceptance.by_position


def train(
    states: Path | Sequence[Path],
    target: str | None,
    out: Path,
    settings: TrainSettings,
    *,
    mix: Sequence[float] | None = None,
    init: str | None = None,
    convention: str | None = None,
) -> list[float]:
    """Write a drafter to `out`, or resume one. `convention` is for the layer ids of `init`.

    Returns its held-out acceptance by draft position, and on any rank but the first, nothing.
    """
    folders = [states] if isinstance(states, Path) else states
    job = _Job(folders, mix or [1.0] * len(folders), out, settings, target, init, convention)
    with join_ranks() as ranks, contextlib.ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(exclusive(out)))
        acceptance = _train(job, ranks)
    return acceptance if ranks.rank == 0 else []
