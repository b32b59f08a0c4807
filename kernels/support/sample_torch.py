"""The sampler of `sample.py` in torch: its reference, the CPU's sampler and the GPU's fallback."""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from .noise import gumbel_reference, noise_key_reference, uniform_reference

# An infinite temperature would turn a masked logit into NaN.
MAX_TEMPERATURE = 1e30
# Sorting takes about 60 bytes of temporaries per logit, and a server has little memory to spare.
_SORTED_ROWS = 16


@torch.no_grad()
def sample_reference(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    seeds: Tensor,
    positions: Tensor,
    offset: int = 0,
) -> Tensor:
    """`sample` in torch, on any device."""
    settings = (temperatures, top_ks, top_ps, min_ps)
    rows_per_request = check_arguments(logits, *settings, seeds, positions)
    keys = noise_key_reference(seeds.repeat_interleave(rows_per_request), positions + offset)
    draw = draw_by_sorting if logits.is_cuda else draw_row_by_row
    return draw(logits, keys, *(each.repeat_interleave(rows_per_request) for each in settings))


def draw_by_sorting(logits: Tensor, keys: Tensor, *settings: Tensor) -> Tensor:
    """For a GPU: it needs no host synchronisation. All arguments have one entry per row."""
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    places = torch.arange(logits.shape[1], device=logits.device)
    for start in range(0, len(logits), _SORTED_ROWS):
        rows = slice(start, start + _SORTED_ROWS)
        temperature, top_k, top_p, min_p = (each[rows, None] for each in settings)
        # Adding 0.0 turns -0.0 into 0.0, so that the two tie.
        ranked, ids = (logits[rows].float() + 0.0).sort(descending=True, stable=True)
        scaled = (ranked - ranked[:, :1]) / temperature.clamp(max=MAX_TEMPERATURE)
        weights = scaled.exp()
        mass = weights.cumsum(1, dtype=torch.float64)
        inside = (mass - weights < top_p * mass[:, -1:].float()) | (top_p >= 1)
        inside &= (places < top_k) & (weights >= min_p.clamp(max=1))
        scores = scaled + gumbel_reference(uniform_reference(keys[rows, None], ids))
        winners = ids.gather(1, scores.masked_fill_(~inside, -math.inf).argmax(1, keepdim=True))
        peak, top = logits[rows].max(1, keepdim=True)
        tokens[rows] = torch.where((temperature > 0) & peak.isfinite(), winners, top)[:, 0]
    return tokens


def draw_row_by_row(logits: Tensor, keys: Tensor, *settings: Tensor) -> Tensor:
    """For a CPU: a row stays in the CPU's cache, and the tokens that cannot win are not sorted."""
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    for row, values in enumerate(zip(*(each.tolist() for each in settings), strict=True)):
        tokens[row] = _sample_row(logits[row].float(), keys[row], *values)
    return tokens


def _sample_row(
    logits: Tensor, key: Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> Tensor:
    peak, top = logits.max(0)
    if top_k <= 1 or temperature <= 0 or not math.isfinite(peak):
        return top
    vocab = len(logits)
    scaled = (logits - peak).div_(min(temperature, MAX_TEMPERATURE))
    weights = (scaled * math.log2(math.e)).exp2_()  # torch's exp is slow on CPU where it underflows
    budget = (top_p * weights.sum()).item() if top_p < 1 else math.inf

    def is_outside(token: int) -> bool:
        above = torch.empty_like(logits)
        torch.ge(logits[:token], logits[token], out=above[:token])
        torch.gt(logits[token:], logits[token], out=above[token:])
        count, mass = above.sum().item(), above.mul_(weights).sum().item()
        return count > 0 and (count >= top_k or mass >= budget or weights[token].item() < min_p)

    # The top token is in the support, so the winner has to match its score. As g <= -log(u), that
    # takes u <= weight * exp(-g[top]). Few tokens pass, and only those need the logarithms.
    u = uniform_reference(key, torch.arange(vocab, device=key.device))
    u_scale = 1.001 * math.exp(-gumbel_reference(u[top]))  # with a margin for rounding
    ids = (u <= weights * u_scale).nonzero()[:, 0]
    scores = scaled[ids] + gumbel_reference(u[ids])

    winner = ids[scores.argmax()]
    if not is_outside(int(winner)):
        return winner
    ranking = logits[ids].argsort(descending=True, stable=True)
    ids, scores = ids[ranking], scores[ranking]
    return ids[scores[: bisect_left(ids.tolist(), True, key=is_outside)].argmax()]


def check_arguments(
    logits: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    seeds: Tensor,
    positions: Tensor,
) -> int:
    """Assert the shapes and types that `sample` documents, and return the rows per request."""
    assert logits.ndim == 2 and logits.shape[1] > 0, f"logits are {logits.shape}, not [rows, vocab]"
    assert logits.dtype in (torch.float32, torch.bfloat16, torch.float16), logits.dtype
    rows, requests = len(logits), len(seeds)
    assert rows == 0 or logits.stride(1) == 1, f"logits have strides {logits.stride()}, not (n, 1)"
    rows_per_request = rows // max(requests, 1)
    assert rows == requests * rows_per_request, f"{rows} rows do not split into {requests} requests"
    for name, tensor, length, dtype in (
        ("temperatures", temperatures, requests, torch.float32),
        ("top_ks", top_ks, requests, torch.int32),
        ("top_ps", top_ps, requests, torch.float32),
        ("min_ps", min_ps, requests, torch.float32),
        ("seeds", seeds, requests, torch.int64),
        ("positions", positions, rows, torch.int64),
    ):
        found = (tuple(tensor.shape), tensor.dtype, tensor.device)
        expected = ((length,), dtype, logits.device)
        assert found == expected, f"{name}: found {found}, expected {expected}"
    return rows_per_request
