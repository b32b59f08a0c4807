"""KV slot bookkeeping, under the names and signatures of the `sgl_kernel` ops it stands in for.

`req_to_token[r, i]` is the KV slot of token i of request r. Results are written in place.
"""

import torch
from torch import Tensor


def _cells(requests: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The (row, column) of every cell in each request's [start, end), request by request."""
    lengths = (ends - starts).long()
    first_cell = lengths.cumsum(0) - lengths
    rows = requests.long().repeat_interleave(lengths)
    return rows, torch.arange(len(rows)) + (starts - first_cell).repeat_interleave(lengths)


def assign_req_to_token_pool_cpu(
    requests: Tensor, req_to_token: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _width: int
) -> None:
    rows, columns = _cells(requests, starts, ends)
    req_to_token[rows, columns] = slots[: len(rows)].to(req_to_token.dtype)


def assign_extend_cache_locs_cpu(
    requests: Tensor, req_to_token: Tensor, starts: Tensor, ends: Tensor, out: Tensor, _width: int
) -> None:
    rows, columns = _cells(requests, starts, ends)
    out[: len(rows)] = req_to_token[rows, columns]


def assign_draft_cache_locs_contiguous_cpu(
    requests: Tensor,
    req_to_token: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    _width: int,
    topk: int,
    steps: int,
) -> None:
    columns = seq_lens[:, None] + torch.arange(topk * steps)
    out.copy_(req_to_token[requests[:, None], columns].flatten())


def fill_accept_out_cache_loc_cpu(accept_index: Tensor, slots: Tensor, out: Tensor) -> None:
    accepted = accept_index[accept_index >= 0]
    out[: len(accepted)] = slots[accepted]
