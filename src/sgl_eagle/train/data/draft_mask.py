"""The drafts that one pass over a batch makes side by side, and what each of them attends to.

Samples lie end to end, one row per token. A draft begins at a row t. Its step s reads token
t + s + 1 and predicts the next. As in serving, it sees the keys of its sample's rows up to t, which
come from the target's states, and the keys of its own later steps.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

# Drafts attend in blocks, each to the keys up to its last row. A GPU wants few and large launches.
_BLOCK = {"cpu": 96, "cuda": 1024}


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """[heads, rows, dim]. On a CPU, the fused kernel's backward pass is four times as slow."""
    if q.is_cuda:
        return functional.scaled_dot_product_attention(q[None], k[None], v[None], bias)[0]
    # oneDNN compiles a kernel for each new shape, which takes longer than these products.
    rows, more_rows, more_keys = q.shape[1], -q.shape[1] % 48, -k.shape[1] % 32
    q = functional.pad(q, (0, 0, 0, more_rows))
    k, v = (functional.pad(x, (0, 0, 0, more_keys)) for x in (k, v))
    bias = functional.pad(bias, (0, 0, 0, more_rows))
    bias = functional.pad(bias, (0, more_keys), value=-torch.inf)
    return (torch.baddbmm(bias, q, k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1) @ v)[:, :rows]


class DraftMask:
    """One draft from each row at or after a sample's `first`. Each tensor has a row per draft."""

    def __init__(self, lengths: Sequence[int], firsts: Sequence[int], device: torch.device) -> None:
        self.lengths, self.step = list(lengths), 0
        self.all_positions = torch.cat([torch.arange(n) for n in lengths]).to(device)
        sizes, starts = torch.tensor(lengths).to(device), torch.tensor(firsts).to(device)
        sample = torch.repeat_interleave(sizes)
        left = sizes[sample] - 1 - self.all_positions
        self.rows = ((self.all_positions >= starts[sample]) & (left > 0)).nonzero()[:, 0]
        self._sample, self._left = sample[self.rows], left[self.rows]
        self.state = torch.empty(len(self.rows), 0, device=device)
        self._context: Sequence[Tensor] = ()
        self._own: list[Tensor] = []

    @property
    def reads(self) -> Tensor:
        """The row of the token that each draft reads in this step."""
        return self.rows + self.step + 1

    @property
    def positions(self) -> Tensor:
        return self.all_positions[self.rows] + self.step

    def keep(self, wanted: Tensor) -> None:
        """Between steps: end the drafts that the mask leaves out."""
        if not wanted.all():
            at = wanted.nonzero()[:, 0]
            self.rows, self._sample, self._left = self.rows[at], self._sample[at], self._left[at]
            self.state = self.state.index_select(0, at)
            self._own = [tensor.index_select(1, at) for tensor in self._own]

    def advance(self) -> None:
        self.step += 1
        self.keep(self._left > self.step)

    def store(self, keys: Tensor, values: Tensor) -> None:
        """[rows, heads, dim]: of every row in the first step, and of each draft afterwards."""
        both = torch.cat([keys, values], -1).transpose(0, 1).contiguous()
        if self.step == 0:
            self._context = both.split(self.lengths, 1)
        else:
            self._own.append(both)

    def attend(self, queries: Tensor, window: int | None) -> Tensor:
        """[drafts, heads, dim], in and out. A `window` counts the token itself."""
        context, positions = self._context, self.all_positions[self.rows]
        block, heads = _BLOCK[queries.device.type], len(context[0])
        counts = self._sample.bincount(minlength=len(context)).tolist()
        blocks = [
            (sample, min(block, count - start))
            for sample, count in enumerate(counts)
            for start in range(0, count, block)
        ]
        sizes = [size for _, size in blocks]
        ends = (positions[torch.tensor(sizes).cumsum(0) - 1] + 1).tolist()
        # Heads that share keys become further rows: [key heads, drafts, group, dim].
        grouped = queries.unflatten(1, (heads, -1)).transpose(0, 1).contiguous()
        own = self._own if window is None else self._own[-window:]
        parts = [positions.split(sizes), *(tensor.split(sizes, 1) for tensor in (grouped, *own))]
        outputs = []
        for (sample, _), end, at, q, *mine in zip(blocks, ends, *parts, strict=True):
            behind = at[:, None] - torch.arange(end, device=at.device)
            visible = behind >= 0
            if window is not None:
                visible &= behind + self.step < window
            visible = torch.cat([visible, *[at[:, None] == at] * len(mine)], 1)
            bias = torch.where(visible, 0.0, -torch.inf).to(q.dtype)
            k, v = torch.cat([context[sample][:, :end], *mine], 1).chunk(2, -1)
            bias = bias.repeat_interleave(q.shape[2], 0)
            outputs.append(_attend(q.flatten(1, 2), k, v, bias).unflatten(1, q.shape[1:3]))
        return torch.cat(outputs, 1).transpose(0, 1).flatten(1, 2)
