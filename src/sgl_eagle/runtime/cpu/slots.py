"""KV slot bookkeeping, under the names and signatures of the GPU ops that it replaces.

`req_to_token[r, i]` is the KV slot of token i of request r. The `_cpu` ops write in place.
A round moves a few slots a request, which costs far less in NumPy than in torch.
"""

from collections.abc import Iterator

from torch import Tensor


def _spans(requests: Tensor, starts: Tensor, ends: Tensor) -> Iterator[tuple[int, slice, slice]]:
    """Each request's row and its columns [start, end), with their place in a list of them all."""
    done = 0
    for row, start, end in zip(requests.tolist(), starts.tolist(), ends.tolist(), strict=True):
        yield row, slice(start, end), slice(done, done := done + end - start)


def assign_req_to_token_pool_cpu(
    requests: Tensor, req_to_token: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _width: int
) -> None:
    table, listed = req_to_token.numpy(), slots.numpy()
    for row, columns, place in _spans(requests, starts, ends):
        table[row, columns] = listed[place]


def assign_extend_cache_locs_cpu(
    requests: Tensor, req_to_token: Tensor, starts: Tensor, ends: Tensor, out: Tensor, _width: int
) -> None:
    table, listed = req_to_token.numpy(), out.numpy()
    for row, columns, place in _spans(requests, starts, ends):
        listed[place] = table[row, columns]


def assign_draft_cache_locs_contiguous_cpu(
    requests: Tensor,
    req_to_token: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    _width: int,
    topk: int,
    steps: int,
) -> None:
    assign_extend_cache_locs_cpu(
        requests, req_to_token, seq_lens, seq_lens + topk * steps, out, _width
    )


def fill_accept_out_cache_loc_cpu(accept_index: Tensor, slots: Tensor, out: Tensor) -> None:
    accepted = accept_index[accept_index >= 0]
    out[: len(accepted)] = slots[accepted]


def gather_spec_extras(indices: Tensor, *buffers: Tensor | None) -> list[Tensor | None]:
    """The rows `indices` of each per-request buffer that the overlap scheduler keeps for drafts."""
    return [None if buffer is None else buffer[indices] for buffer in buffers]
