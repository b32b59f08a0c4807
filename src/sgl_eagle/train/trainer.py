"""The training loop. Every rank takes the same steps, on its own share of each step's batches."""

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
from sgl_eagle.train.evaluate import measure
from sgl_eagle.train.loss import Objective, with_noise
from sgl_eagle.train.model.draft_model import DraftModel
from sgl_eagle.train.optimizer import learning_rate, make_optimizers
from sgl_eagle.train.sampled_softmax import Shortlist
from sgl_eagle.train.settings import TrainSettings


@dataclass
class Position:
    """With the weights and the optimisers' state, all that a run needs to go on."""

    epoch: int = 0
    batch: int = 0  # within the epoch
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    done: float = 0.0  # the share of the run, by whichever limit is nearest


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
        self._objective = Objective(drafter, target_head, settings)
        self._shortlist = None
        if count := settings.batch_vocabulary:
            uses = batches.token_uses(data.all_training, len(target_head))
            self._shortlist = Shortlist(drafter.token_ids, uses, count)
        self._optimizers = make_optimizers(drafter.network, settings, drafter.head.dtype)
        self.position = Position()

    def state(self) -> dict[str, Any]:
        return {
            "position": asdict(self.position),
            "weights": self._drafter.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"])
        self._drafter.network.load_state_dict(state["weights"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _share_done(self, batch: int, batches: int, steps: int) -> float:
        settings, at = self._settings, self.position
        return max(
            (at.epoch + batch / batches) / settings.epochs,
            steps / settings.max_steps if settings.max_steps else 0,
            at.seconds / 60 / settings.max_minutes if settings.max_minutes else 0,
        )

    def _learn(self, groups: Sequence[Sequence[Entry]], rate: float) -> float:
        """One optimiser step. Returns the loss per response token."""
        settings, ranks, at = self._settings, self._ranks, self.position
        responses = sum(entry.length - entry.prompt_length for group in groups for entry in group)
        loss = torch.zeros((), device=ranks.device)
        for number, group in ranks.share(list(enumerate(groups, at.batch))):
            seed = zlib.crc32(f"{settings.seed} {at.epoch} {number}".encode())
            batch = with_noise(batches.load(group, ranks.device), settings.noise, seed)
            rows = self._shortlist.draw(batch.tokens, seed) if self._shortlist else None
            loss += self._objective.backward(batch, 1 / responses, rows)
        parameters = list(self._drafter.network.parameters())
        for parameter in parameters:
            if parameter.grad is None:  # An epoch's last step may have no batch for this rank.
                parameter.grad = torch.zeros_like(parameter)
        ranks.add_up([loss, *(p.grad for p in parameters if p.grad is not None)])
        if not (loss + torch.nn.utils.clip_grad_norm_(parameters, 1.0)).isfinite():
            raise SglEagleError(
                f"the loss or its gradient is not finite in step {at.steps + 1}. Try a lower "
                "--learning-rate."
            )
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def held_out(self) -> list[AcceptanceCounts]:
        """For each folder."""
        settings, results = self._settings, []
        for entries in self._data.held_out:
            groups = self._ranks.share(batches.pack(entries, settings.batch_tokens))
            first, *others = self._ranks.gather(measure(self._drafter, groups, settings.unroll))
            results.append(sum(others, first))
        return results

    def _report(self, bar: Any, when: str) -> AcceptanceCounts:
        results = self.held_out()
        whole = sum(results[1:], results[0])
        lines = [f"{when}: held-out {whole}"]
        for source, result in zip(self._data.sources, results, strict=True):
            if len(results) > 1 and result.accept_length:
                lines.append(f"  {source.folder}: {result}")
        if bar is not None:
            bar.write("\n".join(lines), file=bar.fp)
        return whole

    def _steps(self) -> Iterator[float]:
        """Yields each step's loss, with `position` just after it."""
        settings, at = self._settings, self.position
        width = self._ranks.count * settings.accumulate
        while at.done < 1:
            epoch = self._data.epoch(at.epoch, settings.seed, settings.batch_tokens)
            for start in range(at.batch, len(epoch), width):
                began, groups = time.monotonic(), epoch[start : start + width]
                end = start + len(groups)
                after = self._share_done(end, len(epoch), at.steps + 1)
                loss = self._learn(groups, learning_rate(settings, at.done, after))
                at.seconds += self._ranks.greatest(time.monotonic() - began)[0]
                at.steps += 1
                at.tokens += sum(entry.length for group in groups for entry in group)
                at.done = min(1, self._share_done(end, len(epoch), at.steps))
                at.epoch, at.batch = (at.epoch + 1, 0) if end == len(epoch) else (at.epoch, end)
                yield loss
                if at.done == 1:
                    return

    def fit(self, checkpoint: Callable[[], None], report_first: bool) -> AcceptanceCounts:
        """Train to the end of the run, and return the held-out acceptance."""
        at, first = self.position, self._ranks.rank == 0
        saved, losses = at.seconds, []
        with _bar(at.done, first) as bar, _deferred_signals() as signals:
            if report_first:
                self._report(bar, "at the start")
            for loss in self._steps():
                losses.append(loss)
                if bar is not None:
                    speed = f"{at.tokens / at.seconds:.0f} tokens/s"
                    bar.set_postfix_str(f"step {at.steps}, loss {loss:.3f}, {speed}", refresh=False)
                    bar.update(int(100 * at.done) - bar.n)
                stop = int(self._ranks.greatest(max(signals, default=0))[0])
                due = at.seconds - saved >= 60 * self._settings.checkpoint_minutes
                if at.done == 1:
                    break
                if stop or due:
                    checkpoint()
                    saved = at.seconds
                if stop:
                    if first:
                        say(f"stopped after step {at.steps}. Repeat the command to resume.")
                    raise ReportedError(128 + stop)
                if at.batch == 0 or (due and self._settings.checkpoint_minutes):
                    self._report(bar, self._describe(losses))
                    losses = []
            return self._report(bar, self._describe(losses))

    def _describe(self, losses: Sequence[float]) -> str:
        at = self.position
        loss = f", loss {sum(losses) / len(losses):.3f}" if losses else ""
        return f"epoch {at.epoch + bool(at.batch)}, step {at.steps}{loss}"
