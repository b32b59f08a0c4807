"""The training loss: cross-entropy to the target's distribution, at each draft step.

The head is frozen, so its gradient is taken by hand, a few rows at a time. No step's logits are
kept, and autograd runs only through the drafter's layer.
"""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from sgl_eagle.train.data.batches import Batch
from sgl_eagle.train.model.draft_model import DraftModel
from sgl_eagle.train.settings import TrainSettings

# Logits computed at once: few enough for a CPU's cache, and enough to fill a GPU.
_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 27}


def rows_at_once(head: Tensor) -> int:
    return max(128, _LOGITS[head.device.type] // len(head))


def with_noise(batch: Batch, share: float, seed: int) -> Batch:
    """Uniform noise, whose deviation is `share` of each captured state's median magnitude.

    A few channels are hundreds of times as large as the rest, so a mean would follow those alone.
    """
    if not share:
        return batch
    layers, device = batch.layers.unflatten(1, (-1, batch.final.shape[1])), batch.layers.device
    size = layers[..., :: max(1, layers.shape[-1] // 32)].abs().float().median(-1, True).values
    generator = torch.Generator(device).manual_seed(seed)
    noise = torch.empty(layers.shape, device=device).uniform_(-1, 1, generator=generator)
    noisy = noise.mul_(3**0.5 * share * size).add_(layers)
    return dataclasses.replace(batch, layers=noisy.flatten(1))


@dataclasses.dataclass(frozen=True)
class _Heads:
    """The drafter's head and the target's, with a row for each of the same tokens."""

    own: Tensor
    target: Tensor
    token_ids: Tensor
    padding: Tensor  # A head may have more rows than the target has tokens.

    def only(self, rows: Tensor) -> "_Heads":
        own = self.own[rows]
        target = own if self.target is self.own else self.target[rows]
        return _Heads(own, target, self.token_ids[rows], self.padding[rows])


class Objective:
    def __init__(self, drafter: DraftModel, target_head: Tensor, settings: TrainSettings) -> None:
        self._drafter, self._settings = drafter, settings
        own, ids, size = drafter.head, drafter.token_ids, len(target_head)
        target = target_head[ids.clamp(max=size - 1).cpu()].to(own)
        self._heads = _Heads(own, own if target.equal(own) else target, ids, ids >= size)
        self._tokens = max(size, int(ids.max()) + 1)

    def _teacher(self, heads: _Heads, final: Tensor) -> Tensor:
        """The target's distribution over the drafter's tokens."""
        head, padding = heads.target, heads.padding.nonzero()[:, 0]
        scaled = (final.float() / self._settings.teacher_temperature).to(head.dtype)
        teacher, step = head.new_empty(len(final), len(head)), rows_at_once(head)
        for rows, out in zip(scaled.split(step), teacher.split(step), strict=True):
            logits = functional.linear(rows, head).index_fill_(1, padding, -torch.inf)
            torch.softmax(logits, -1, head.dtype, out=out)
        return teacher

    def _compare(
        self, head: Tensor, outputs: Tensor, teacher: Tensor, at: Tensor, text: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The summed loss, its gradient, and how many tokens each row ranks above the `text`.

        The `text` is given as rows of the head, with -1 for a token that has none.
        """
        losses, gradients, ranks = [], [], []
        parts = (tensor.split(rows_at_once(head)) for tensor in (outputs, at, text))
        for rows, taught, right in zip(*parts, strict=True):
            wanted, logits = teacher.index_select(0, taught), functional.linear(rows, head)
            logs = logits.log_softmax(-1, head.dtype)
            losses.append(-(wanted * logs).sum(-1).float().sum())
            gradients.append(logs.exp_().sub_(wanted) @ head)
            if self._settings.follow_top:
                above = logits.gt_(logits.gather(1, right.clamp(min=0)[:, None])).sum(-1)
                ranks.append(above.masked_fill_(right < 0, torch.inf))
        return torch.stack(losses).sum(), torch.cat(gradients), torch.cat(ranks) if ranks else at

    def backward(self, batch: Batch, scale: float, rows: Tensor | None = None) -> Tensor:
        """Add the gradient of `scale` times the batch's summed loss, and return that product.

        With `rows` of the head, both distributions are over those tokens alone.
        """
        settings, drafts = self._settings, batch.drafts()
        heads = self._heads if rows is None else self._heads.only(rows)
        ids = heads.token_ids
        head_row = ids.new_full((self._tokens,), -1)
        head_row[ids] = torch.arange(len(ids), device=ids.device)
        first_reads, following = drafts.reads, head_row[batch.tokens.roll(-1)]
        teacher = self._teacher(heads, batch.final[first_reads])
        total, outputs, gradients = torch.zeros((), device=teacher.device), [], []
        with self._drafter.precision():
            for step, output in enumerate(self._drafter.unroll(batch, drafts, settings.unroll)):
                at = torch.searchsorted(first_reads, drafts.reads)
                with torch.no_grad():
                    loss, gradient, ranks = self._compare(
                        heads.own, output, teacher, at, following[drafts.reads]
                    )
                weight = scale * settings.step_weight**step
                total += weight * loss
                outputs.append(output)
                gradients.append(gradient.mul_(weight))
                if settings.follow_top:
                    drafts.keep(ranks < settings.follow_top)
        torch.autograd.backward(outputs, gradients)
        return total
