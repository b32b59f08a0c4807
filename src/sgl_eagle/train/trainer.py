"""The training loop. Every rank takes the same steps, on its own shard of each step's batches."""

import contextlib
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from sgl_eagle.common.console import progress, say
from sgl_eagle.common.errors import ReportedError, SglEagleError
from sgl_eagle.datagen.states import Entry
from sgl_eagle.train.acceptance import AcceptanceCounts
from sgl_eagle.train.data import batches
from sgl_eagle.train.data.dataset import Dataset
from sgl_eagle.train.distributed import Ranks
from sgl_eagle.train.evaluate import count_acceptance
from sgl_eagle.train.loss import DistillationLoss
from sgl_eagle.train.model.draft_model import DraftModel
from sgl_eagle.train.optimizer import learning_rate, make_optimizers
from sgl_eagle.train.sampled_softmax import CandidateSampler
from sgl_eagle.train.settings import TrainSettings


@dataclass
class TrainProgress:
    """How far a run has come. Checkpoints store these fields by name, under `position`."""

    epoch: int = 0
    batch: int = 0  # within the epoch
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    done: float = 0.0  # the fraction of the run, by whichever limit is nearest


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM is only noted, so that a checkpoint can be written."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        restore()


def _bar(done: float, shown: bool) -> Any:
    if not shown:
        return contextlib.nullcontext()
    bar = progress("train", 100, int(100 * done), unit="%")
    bar.bar_format = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"
    return bar


class Trainer:
    def __init__(
        self,
        drafter: DraftModel,
        target_head: Tensor,
        data: Dataset,
        settings: TrainSettings,
        ranks: Ranks,
    ) -> None:
        self._drafter, self._data, self._settings, self._ranks = drafter, data, settings, ranks
        self._loss = DistillationLoss(drafter, target_head, settings)
        self._sampler = None
        if size := settings.batch_vocabulary:
            counts = batches.token_counts(data.all_training, len(target_head))
            self._sampler = CandidateSampler(drafter.token_ids, counts, size)
        self._optimizers = make_optimizers(drafter.network, settings, drafter.head.dtype)
        self.progress = TrainProgress()

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": asdict(self.progress),
            "weights": self._drafter.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress = TrainProgress(**state["position"])
        self._drafter.network.load_state_dict(state["weights"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _fraction_done(self, batch: int, epoch_batches: int, steps: int) -> float:
        settings, now = self._settings, self.progress
        return max(
            (now.epoch + batch / epoch_batches) / settings.epochs,
            steps / settings.max_steps if settings.max_steps else 0,
            now.seconds / 60 / settings.max_minutes if settings.max_minutes else 0,
        )

    def _step(self, groups: Sequence[Sequence[Entry]], rate: float) -> float:
        """One optimiser step, with gradients accumulated and all-reduced over `groups`.

        Returns the loss per response token.
        """
        settings, ranks, now = self._settings, self._ranks, self.progress
        response_tokens = sum(e.length - e.prompt_length for group in groups for e in group)
        loss = torch.zeros((), device=ranks.device)
        for number, group in ranks.shard(list(enumerate(groups, now.batch))):
            seed = zlib.crc32(f"{settings.seed} {now.epoch} {number}".encode())
            batch = batches.with_noise(batches.load(group, ranks.device), settings.noise, seed)
            candidates = self._sampler.draw(batch.tokens, seed) if self._sampler else None
            loss += self._loss.backward(batch, 1 / response_tokens, candidates)
        parameters = list(self._drafter.network.parameters())
        for parameter in parameters:
            if parameter.grad is None:  # An epoch's last step may have no batch for this rank.
                parameter.grad = torch.zeros_like(parameter)
        ranks.all_reduce_sum([loss, *(p.grad for p in parameters if p.grad is not None)])
        if not (loss + torch.nn.utils.clip_grad_norm_(parameters, 1.0)).isfinite():
            raise SglEagleError(
                f"the loss or its gradient is not finite in step {now.steps + 1}. Try a lower "
                "--learning-rate."
            )
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def held_out(self) -> list[AcceptanceCounts]:
        """The held-out acceptance of each folder, over all ranks."""
        settings, results = self._settings, []
        for entries in self._data.held_out:
            groups = self._ranks.shard(batches.pack(entries, settings.batch_tokens))
            local = count_acceptance(self._drafter, groups, settings.unroll)
            first, *others = self._ranks.all_gather(local)
            results.append(sum(others, first))
        return results

    def _report(self, bar: Any, when: str) -> AcceptanceCounts:
        results = self.held_out()
        total = sum(results[1:], results[0])
        lines = [f"{when}: held-out {total}"]
        for source, result in zip(self._data.sources, results, strict=True):
            if len(results) > 1 and result.accept_length:
                lines.append(f"  {source.folder}: {result}")
        if bar is not None:
            bar.write("\n".join(lines), file=bar.fp)
        return total

    def _run_steps(self) -> Iterator[float]:
        """Yields each step's loss, with `progress` just after it."""
        settings, now = self._settings, self.progress
        per_step = self._ranks.world_size * settings.accumulate
        while now.done < 1:
            epoch = self._data.epoch(now.epoch, settings.seed, settings.batch_tokens)
            for start in range(now.batch, len(epoch), per_step):
                began, groups = time.monotonic(), epoch[start : start + per_step]
                end = start + len(groups)
                after = self._fraction_done(end, len(epoch), now.steps + 1)
                loss = self._step(groups, learning_rate(settings, now.done, after))
                now.seconds += self._ranks.all_reduce_max(time.monotonic() - began)
                now.steps += 1
                now.tokens += sum(entry.length for group in groups for entry in group)
                now.done = min(1, self._fraction_done(end, len(epoch), now.steps))
                now.epoch, now.batch = (now.epoch + 1, 0) if end == len(epoch) else (now.epoch, end)
                yield loss
                if now.done == 1:
                    return

    def fit(self, checkpoint: Callable[[], None], evaluate_first: bool) -> AcceptanceCounts:
        """Train to the end of the run, and return the held-out acceptance."""
        now, first = self.progress, self._ranks.rank == 0
        saved, losses = now.seconds, []
        with _bar(now.done, first) as bar, _deferred_signals() as signals:
            if evaluate_first:
                self._report(bar, "at the start")
            for loss in self._run_steps():
                losses.append(loss)
                if bar is not None:
                    speed = now.tokens / now.seconds
                    postfix = f"step {now.steps}, loss {loss:.3f}, {speed:.0f} tokens/s"
                    bar.set_postfix_str(postfix, refresh=False)
                    bar.update(int(100 * now.done) - bar.n)
                stop = int(self._ranks.all_reduce_max(max(signals, default=0)))
                due = now.seconds - saved >= 60 * self._settings.checkpoint_minutes
                if now.done == 1:
                    break
                if stop or due:
                    checkpoint()
                    saved = now.seconds
                if stop:
                    if first:
                        say(f"stopped after step {now.steps}. Repeat the command to resume.")
                    raise ReportedError(128 + stop)
                if now.batch == 0 or (due and self._settings.checkpoint_minutes):
                    self._report(bar, self._describe(losses))
                    losses = []
            return self._report(bar, self._describe(losses))

    def _describe(self, losses: Sequence[float]) -> str:
        now = self.progress
        loss = f", loss {sum(losses) / len(losses):.3f}" if losses else ""
        return f"epoch {now.epoch + bool(now.batch)}, step {now.steps}{loss}"
