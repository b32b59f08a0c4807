"""The attention buffers of speculation's CUDA graphs: one set for all depths, and none unread.

SGLang builds attention backends for each depth, and each allocates for every mode. But a backend
serves one graph runner, one depth runs at a time, and these buffers are filled before each replay.
The target, the draft steps and draft-extend do not share, as one is planned while another runs.

The patched backends allocate through this module. Outside `init_graph_state` it changes nothing.
`memory/attention.py` predicts the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner.base_cuda_graph_runner import get_batch_sizes_to_capture
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from sgl_eagle.runtime.speculation.budget import is_budgeted, trim_graph_sizes


@dataclass
class _Runner:
    """The graph runner whose backend is allocating."""

    role: str
    mode: ForwardMode
    max_bs: int
    # The largest batch of this role at any depth. A captured buffer cannot grow afterwards.
    max_bs_of_role: int
    # The requests and width of each wide round's largest graph. These are captured last, and under
    # a small threshold they have the most tokens.
    wide_shapes: list[tuple[int, int]]
    # The draft steps, and the parts of a hybrid backend, each need a buffer of their own.
    backends: list[int] = field(default_factory=list)
    masks: int = 0

    @property
    def wide_tokens(self) -> int:
        return max((requests * width for requests, width in self.wide_shapes), default=0)

    def position_of(self, backend: object) -> int:
        if id(backend) not in self.backends:
            self.backends.append(id(backend))
        return self.backends.index(id(backend))


_runner: _Runner | None = None
_buffers: dict[tuple[object, ...], Tensor] = {}


def _wide_shapes(model_runner: Any) -> list[tuple[int, int]]:
    widths = (depth + 1 for depth in get_spec().eagle_wide_depths or ())
    return [
        (trim_graph_sizes(get_batch_sizes_to_capture(model_runner, width)[0], width)[-1], width)
        for width in widths
    ]


def init_graph_state(runner: Any, backend: Any) -> None:
    """Have `backend` allocate for the graphs of one of SGLang's graph runners."""
    global _runner
    spec, mode = get_spec(), runner.capture_forward_mode
    if is_budgeted(spec):
        role, largest, runs_undrafted = "target", runner.max_bs, True
        if runner.model_runner.is_draft_worker:
            role = "draft" if mode.is_decode() else "draft extend"
            skips = getattr(runner.eagle_worker, "can_skip_drafts", False)
            runs_undrafted = not mode.is_decode() and not skips
        if spec.speculative_adaptive and runs_undrafted:
            largest = max(largest, *get_batch_sizes_to_capture(runner.model_runner)[0])
        wide = [] if role == "draft" else _wide_shapes(runner.model_runner)
        _runner = _Runner(role, mode, runner.max_bs, largest, wide)
    try:
        backend.init_cuda_graph_state(runner.max_bs, runner.max_num_token)
    finally:
        _runner = None


def may_decode() -> bool:
    return _runner is None or _runner.mode.is_decode()


def may_verify() -> bool:
    return _runner is None or _runner.mode.is_target_verify()


def decodes_plainly() -> bool:
    """Whether the backend is the target's at depth 0, which needs only what plain serving does."""
    return _runner is not None and _runner.role == "target" and _runner.mode.is_decode()


def shared(
    backend: object,
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: str,
    capacity: int = 0,
) -> Tensor:
    """A buffer that this backend's counterparts at other depths use too.

    With no backend it is scratch for one kernel, and the draft steps share it as well.
    """
    if _runner is None:
        return torch.zeros(shape, dtype=dtype, device=device)
    key = _runner.role, None if backend is None else _runner.position_of(backend), name, dtype
    size = math.prod(shape)
    if key not in _buffers or len(_buffers[key]) < size:
        _buffers[key] = torch.zeros(max(size, capacity), dtype=dtype, device=device)
    return _buffers[key][:size].view(shape)


def verify_mask(
    size_of: Callable[[int, int], int], requests: int, width: int, dtype: torch.dtype, device: str
) -> Tensor:
    """The maker does not know its backend, and under two-batch overlap three masks are live."""
    size = size_of(requests, width)
    if _runner is None:
        return torch.zeros(size, dtype=dtype, device=device)
    _runner.masks += 1
    capacity = max((size_of(*shape) for shape in _runner.wide_shapes), default=0)
    return shared(None, f"mask {_runner.masks}", [size], dtype, device, capacity)


def token_mask(backend: object, tokens: int, width: int, device: str) -> Tensor:
    """FlashInfer's mask, which has a row for each token that is verified."""
    if not may_verify():
        return torch.zeros(0, dtype=torch.uint8, device=device)
    spare = _runner.wide_tokens if _runner else 0
    return shared(backend, "mask", [tokens * width], torch.uint8, device, spare * width)


def kv_table(
    backend: object, name: str, rows: int, width: int, dtype: torch.dtype, device: str
) -> Tensor:
    """A shared table of slots or pages. `rows` may count tokens, but a request fills one row."""
    if _runner is None:
        return torch.zeros(rows, width, dtype=dtype, device=device)
    shape = min(rows, _runner.max_bs), width
    return shared(backend, name, shape, dtype, device, _runner.max_bs_of_role * width)


def sparse_slots(backend: object, rows: int, width: int, device: str) -> Tensor:
    """Sparse attention's table, with a row for each token. The target has none at depth 0."""
    spare = 0
    if _runner is not None:
        spare = max(_runner.wide_tokens, _runner.max_bs_of_role * (_runner.role != "target"))
    return shared(backend, "slots", (rows, width), torch.int32, device, spare * width)


def unread(buffer: Tensor | None, device: str) -> Tensor | None:
    """An empty buffer to pass to a backend's base class, which would otherwise make a full one."""
    return buffer if _runner is None else torch.zeros(0, dtype=torch.int32, device=device)
