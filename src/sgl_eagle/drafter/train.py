"""`drafter train`: teach a drafter the target's next-token distribution, several steps ahead."""

import ctypes
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from sgl_eagle.console import progress
from sgl_eagle.drafter import batches
from sgl_eagle.drafter.batches import Batch
from sgl_eagle.drafter.checkpoint import drafter_config, target_tensor, write_checkpoint
from sgl_eagle.drafter.formats import exclusive
from sgl_eagle.drafter.network import Drafter
from sgl_eagle.drafter.settings import TrainSettings
from sgl_eagle.drafter.states import Entry, read_entries, read_manifest
from sgl_eagle.errors import SglEagleError
from sgl_eagle.models import Model, read_config

# A later step counts only if the earlier ones were accepted.
STEP_WEIGHT = 0.8
# The drafter proposes its best token, so the teacher is sharpened towards its own.
TEACHER_TEMPERATURE = 0.6
HELD_OUT_SHARE = 0.02
WARMUP_SHARE = 0.02


@dataclass(frozen=True)
class Frozen:
    """The target's share in the drafter."""

    embedding: Tensor
    head: Tensor  # the rows of `token_ids`
    token_ids: Tensor


def _drafts(
    drafter: Drafter, frozen: Frozen, batch: Batch, steps: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each step, the logits and the rows they are for, as a mask over the tokens last read."""
    column = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    outputs = drafter.unroll(batch.layers, frozen.embedding[batch.tokens], steps)
    for step, output in enumerate(outputs):
        rows = batch.in_response & (column > step)
        yield functional.linear(output.roll(step + 1, 1)[rows], frozen.head), rows


def _loss(drafter: Drafter, frozen: Frozen, batch: Batch, steps: int) -> Tensor:
    with torch.no_grad():
        final = batch.final[batch.in_response].to(frozen.head.dtype)
        teacher = functional.linear(final / TEACHER_TEMPERATURE, frozen.head).float().softmax(-1)
    total = torch.zeros((), device=teacher.device)
    for step, (logits, rows) in enumerate(_drafts(drafter, frozen, batch, steps)):
        wanted = teacher if len(logits) == len(teacher) else teacher[rows[batch.in_response]]
        total += STEP_WEIGHT**step * functional.cross_entropy(logits, wanted, reduction="sum")
    return total / len(teacher)


@torch.no_grad()
def _acceptance(
    drafter: Drafter, frozen: Frozen, groups: Sequence[Sequence[Entry]], steps: int
) -> list[float]:
    """For each step, the share of drafts that match the held-out text up to and including it."""
    hits, tries = torch.zeros(steps), torch.zeros(steps)
    for entries in groups:
        batch = batches.load(entries, frozen.head.device)
        following = functional.pad(
            batch.tokens.masked_fill(~batch.in_response, -1), (0, 1), value=-1
        )
        following = following[:, 1:]
        alive = possible = batch.in_response
        for step, (logits, rows) in enumerate(_drafts(drafter, frozen, batch, steps)):
            proposed = torch.full_like(batch.tokens, -2)
            proposed[rows] = frozen.token_ids[logits.argmax(-1)]
            alive, possible = alive & (proposed == following), possible & (following >= 0)
            hits[step] += int(alive.sum())
            tries[step] += int(possible.sum())
            alive, possible = alive.roll(1, 1), possible.roll(1, 1)
    return (hits / tries.clamp(min=1)).tolist()


def _reuse_freed_memory() -> None:
    """glibc maps each large tensor afresh, and the page faults are a fifth of a step on a CPU."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def _optimizers(drafter: Drafter, rate: float) -> list[torch.optim.Optimizer]:
    """Muon for the matrices: it gets much further than AdamW on little data."""
    matrices = [p for p in drafter.parameters() if p.ndim == 2]
    scales = [p for p in drafter.parameters() if p.ndim == 1]
    return [
        torch.optim.Muon(matrices, rate, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(scales, rate, betas=(0.9, 0.95), weight_decay=0),
    ]


def _fit(
    drafter: Drafter, frozen: Frozen, entries: list[Entry], settings: TrainSettings
) -> list[float]:
    shuffle = random.Random(settings.seed)
    entries = shuffle.sample(sorted(entries, key=lambda entry: entry.id), len(entries))
    split = max(1, round(HELD_OUT_SHARE * len(entries)))
    held_out = batches.group(entries[:split], settings.batch_tokens, shuffle)
    epochs = [
        batches.group(entries[split:], settings.batch_tokens, shuffle)
        for _ in range(settings.epochs)
    ]
    total = sum(map(len, epochs))
    optimizers = _optimizers(drafter, settings.learning_rate)
    device, dtype = frozen.head.device, frozen.head.dtype
    precision = torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
    with progress("train", total, unit="step") as bar:
        for number, epoch in enumerate(epochs, 1):
            for group in epoch:
                with precision:
                    loss = _loss(drafter, frozen, batches.load(group, device), settings.unroll)
                if not loss.isfinite():
                    raise SglEagleError(f"the loss is {loss:f}. Try a lower --learning-rate.")
                loss.backward()
                torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
                scale = min((bar.n + 1) / (WARMUP_SHARE * total), 1 - bar.n / total)
                for optimizer in optimizers:
                    optimizer.param_groups[0]["lr"] = settings.learning_rate * scale
                    optimizer.step()
                    optimizer.zero_grad()
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
            with precision:
                acceptance = _acceptance(drafter, frozen, held_out, settings.unroll)
            shares = ", ".join(f"{share:.1%}" for share in acceptance)
            bar.write(f"epoch {number}: held-out acceptance by position {shares}", file=bar.fp)
    return acceptance


def train(states: Path, target: str | None, out: Path, settings: TrainSettings) -> list[float]:
    """Write a drafter to `out`. Returns its held-out acceptance by draft position."""
    manifest, entries = read_manifest(states), read_entries(states)
    if len(entries) < 2:
        raise SglEagleError(f"{states} has {len(entries)} samples, and training needs at least 2")
    with exclusive(out):
        out.mkdir(exist_ok=True)
        if any(out.iterdir()):
            raise SglEagleError(f"{out} is not empty. Choose a new folder for --out.")
        folder = Model(target or manifest["model"]).fetch()
        target_config = read_config(folder)
        if (width := entries[0].read("final").shape[1]) != target_config["hidden_size"]:
            raise SglEagleError(
                f"{states} holds states {width} wide, from {manifest['model']}, but {folder} is "
                f"{target_config['hidden_size']} wide"
            )
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        native_bf16 = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        token_ids = batches.frequent_tokens(
            entries, target_config["vocab_size"], settings.vocabulary
        )
        head = target_tensor(folder, "lm_head.weight")[token_ids]
        frozen = Frozen(
            embedding=target_tensor(folder, "model.embed_tokens.weight").to(device),
            head=head.to(device, torch.bfloat16 if native_bf16 else torch.float32),
            token_ids=token_ids.to(device),
        )
        config = drafter_config(target_config, manifest["layers"], len(token_ids))
        torch.manual_seed(settings.seed)
        drafter = Drafter(config).to(device)
        drafter.norm.weight.data.copy_(target_tensor(folder, "model.norm.weight"))

        _reuse_freed_memory()
        acceptance = _fit(drafter, frozen, entries, settings)

        tensors = {name: t.to("cpu", torch.bfloat16) for name, t in drafter.state_dict().items()}
        tensors |= {"lm_head.weight": head, "d2t": token_ids - torch.arange(len(token_ids))}
        config["training"] = {
            **asdict(settings),
            "samples": len(entries),
            "tokens": sum(entry.length for entry in entries),
            "held_out_acceptance": [round(share, 4) for share in acceptance],
        }
        write_checkpoint(out, config, tensors)
    return acceptance
