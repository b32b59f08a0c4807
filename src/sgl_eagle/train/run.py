"""`drafter train`: teach a drafter the target's next-token distribution, several steps ahead."""

import contextlib
import ctypes
import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from sgl_eagle.checkpoint.target_weights import target_tensor
from sgl_eagle.checkpoint.vocabulary import HEAD
from sgl_eagle.common.console import say
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.formats import exclusive
from sgl_eagle.common.models import read_config
from sgl_eagle.train import resume
from sgl_eagle.train.data import batches
from sgl_eagle.train.data.dataset import Dataset, read_folders
from sgl_eagle.train.distributed import Ranks, process_group
from sgl_eagle.train.inputs import fetch_drafter, fetch_target
from sgl_eagle.train.model.copy_heads import add_copy_heads
from sgl_eagle.train.model.draft_model import DraftModel, new_drafter
from sgl_eagle.train.settings import DEFAULT_VOCABULARY, TrainSettings
from sgl_eagle.train.trainer import Trainer

# The settings that may change when a run is resumed, as may the number of ranks.
_FREE_ON_RESUME = ("checkpoint_minutes", "accumulate")
# The calibration set of the copy heads: tokens per batch, and batches.
_CALIBRATION_TOKENS, _CALIBRATION_BATCHES = 4096, 32


@dataclass(frozen=True)
class TrainJob:
    states: Sequence[Path]
    mix: Sequence[float]  # passes per epoch over each of `states`
    out: Path
    settings: TrainSettings
    target: str | None
    init: str | None  # the drafter to fine-tune
    convention: str | None  # whether the layer ids of `init` name inputs or outputs


def _reuse_freed_memory() -> None:
    """Stop glibc from mmapping each large tensor: the page faults are a fifth of a CPU's step."""
    trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def _initial_drafter(job: TrainJob, target: Path, data: Dataset, notes: list[str]) -> DraftModel:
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
        drafter.set_vocabulary(head, vocabulary())
    if drafter.network.window:
        drafter.network.window = None
        notes.append(
            f"{job.init} has a sliding window. The result learns to see the whole context."
        )
    if extras := drafter.patched_only_settings():
        notes.append(
            f"like {job.init}, the result has {', '.join(extras)}, which stock SGLang ignores. "
            "Serve it with sgl-eagle."
        )
    return drafter


def _fingerprint(drafter: DraftModel, with_network: bool) -> str:
    """A hash of the initial model. Random weights are left out, as they can differ by machine."""
    tensors = [drafter.token_ids, drafter.head[:64], drafter.embedding[:64]]
    tensors += drafter.network.parameters() if with_network else []
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def _train(job: TrainJob, ranks: Ranks) -> list[float]:
    settings, out = job.settings, job.out
    sources = read_folders(job.states)
    data = Dataset(sources, job.mix, settings.held_out, settings.max_length)
    target = fetch_target(job.target, sources)
    notes = [f"{data.truncated} samples are cut to --max-length"] if data.truncated else []
    drafter = _initial_drafter(job, target, data, notes)
    hyperparameters = {**asdict(settings), "mix": list(job.mix)}
    run = {
        "states": [source.fingerprint for source in sources],
        **{name: value for name, value in hyperparameters.items() if name not in _FREE_ON_RESUME},
        "start": _fingerprint(drafter, with_network=job.init is not None),
    }
    if any(other != run for other in ranks.all_gather(run)):
        raise SglEagleError("the ranks were given different data, models or flags")
    state = ranks.on_rank_zero(lambda: resume.read_state(out, run))

    drafter.to(ranks.device)
    if settings.copy_heads:
        groups = data.epoch(0, settings.seed, _CALIBRATION_TOKENS)[:_CALIBRATION_BATCHES]
        sample = (batches.load(group, ranks.device) for group in groups)
        add_copy_heads(drafter, settings.copy_heads, sample, settings.seed)
    trainer = Trainer(drafter, target_tensor(target, HEAD), data, settings, ranks)
    if state:
        trainer.load_state_dict(state)
        notes.append(f"resuming after step {trainer.progress.steps}")
    elif ranks.world_size > 1:  # Every rank starts from rank 0's weights.
        trainer.load_state_dict(ranks.on_rank_zero(trainer.state_dict))
    del state
    for note in notes if ranks.rank == 0 else ():
        say(note)

    def record() -> dict[str, Any]:
        return hyperparameters | {
            "vocabulary": len(drafter.head),
            "init": job.init and Path(job.init).name,
            "ranks": ranks.world_size,
            "trained_on": {
                source.fingerprint: len(entries)
                for source, entries in zip(sources, data.training, strict=True)
                if entries
            },
            "samples": sum(len(source.entries) for source in sources),
            "tokens": sum(entry.length for source in sources for entry in source.entries),
            "steps": trainer.progress.steps,
            "tokens_seen": trainer.progress.tokens,
            "minutes": round(trainer.progress.seconds / 60, 2),
        }

    def checkpoint() -> None:
        resume.write_state(out, run, trainer.state_dict())
        drafter.write(out / resume.FOLDER, record())

    _reuse_freed_memory()
    evaluate_first = job.init is not None and trainer.progress.steps == 0
    acceptance = trainer.fit(lambda: ranks.on_rank_zero(checkpoint), evaluate_first)
    result = {
        "held_out_acceptance": [round(rate, 4) for rate in acceptance.by_position],
        "held_out_accept_length": round(acceptance.accept_length, 4),
    }

    def finish() -> None:
        # The state outlives the writing of the drafter, so a kill in between loses nothing.
        resume.write_state(out, run, trainer.state_dict())
        drafter.write(out, record() | result)
        resume.remove_state(out)

    ranks.on_rank_zero(finish)
    return acceptance.by_position


def train(job: TrainJob) -> list[float]:
    """Write a drafter to `job.out`, or resume one.

    Returns its held-out acceptance rate by draft position on rank 0, and [] on the other ranks.
    """
    with process_group() as ranks, contextlib.ExitStack() as stack:
        ranks.on_rank_zero(lambda: stack.enter_context(exclusive(job.out)))
        acceptance = _train(job, ranks)
    return acceptance if ranks.rank == 0 else []
