"""Capture a function's tensor operations, and replay them without running its Python.

As in a CUDA graph, addresses, shapes and Python values are baked in, and to read a tensor on the
host during capture is an error. A leaf is opaque, like a kernel: it is called again at each replay,
and may read its tensor arguments.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from sgl_eagle.runtime.cpu.graphs.copies import launch_copies
from sgl_eagle.runtime.cpu.graphs.pool import GraphMemoryPool
from sgl_eagle.runtime.cpu.kernels import launch

aten = torch.ops.aten
_ALLOCATIONS = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
# These methods read a tensor without passing through torch's dispatcher.
_HOST_METHODS = {name: getattr(Tensor, name) for name in ("tolist", "numpy", "cpu")}

_recorder: "_Recorder | None" = None


class HostReadError(RuntimeError):
    def __init__(self, operation: object) -> None:
        super().__init__(
            f"{operation} reads a tensor on the host, which a graph cannot replay. "
            "--cuda-graph-backend-decode disabled serves without graphs."
        )


def leaf(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record `function` as one opaque call. Its outputs must keep their shapes at every replay."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (recorder := _recorder) is None:
            return function(*args, **kwargs)
        with _disable_current_modes(), _recording(None):
            return recorder.record(function, args, kwargs)

    return call


def _reads_on_host(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        # A mask becomes a list of indices, unless all that it selects gets one value.
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return has_mask and (op.overloadpacket is aten.index or args[2].numel() > 1)
    if torch.Tag.dynamic_output_shape in op.tags:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and not each.is_mkldnn]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _run_and_wait(collective: Any, *args: Any, **kwargs: Any) -> Any:
    """The caller's wait for a collective is Python, which a replay would leave out."""
    result = collective(*args, **kwargs)
    boxed = result[-1] if isinstance(result, tuple) else result
    if boxed is not None and (work := torch.distributed.Work.unbox(boxed)):
        work.wait()
    return result


class _Recorder(TorchDispatchMode):
    def __init__(self, pool: GraphMemoryPool) -> None:
        super().__init__()
        self._pool = pool
        self.steps: list[Callable[[], Any] | list[int]] = []
        self.storages: list[torch.UntypedStorage] = []

    def record_launch(self, words: list[int], tensors: list[Tensor]) -> None:
        self.steps.append(words)
        self.storages += [each.untyped_storage() for each in tensors if not self._pool.owns(each)]

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:  # torch.tensor(...), which the graph may then change.
            op = aten.clone.default
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # Only inference mode lets such an operation arrive here whole.
                return op.decompose(*args, **kwargs)
        if op.overloadpacket in _ALLOCATIONS:
            return self._pool.empty_like(op(*args, **kwargs))
        if _reads_on_host(op, args, kwargs):
            raise HostReadError(op)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            return self.record(functools.partial(_run_and_wait, op), args, kwargs)
        return self.record(op, args, kwargs)

    def record(self, function: Any, args: Any, kwargs: Any) -> Any:
        result, pool = function(*args, **kwargs), self._pool
        destinations: list[Any] = []  # None for a result that is part of an argument
        given = {_storage(each) for each in _tensors((args, kwargs))}

        def move_to_pool(tensor: Tensor) -> Tensor:
            is_new = _storage(tensor) not in given
            if is_new:
                tensor = pool.empty_like(tensor).copy_(tensor)
            destinations.append(pool.address_of(tensor) if is_new else None)
            return tensor

        result = tree_map_only(Tensor, move_to_pool, result)
        if launch_copies(function, args, result):
            return result
        args, kwargs = tree_map_only(Tensor, pool.address_of, (args, kwargs))
        call = functools.partial(function, *args, **kwargs)
        if all(each is None for each in destinations):
            self.steps.append(call)
        elif isinstance(result, Tensor):
            self.steps.append(lambda: destinations[0].copy_(call()))
        else:
            self.steps.append(lambda: _copy_all(destinations, _tensors(call())))
        return result


def _copy_all(destinations: list[Tensor | None], tensors: list[Tensor]) -> None:
    for destination, tensor in zip(destinations, tensors, strict=True):
        if destination is not None:
            destination.copy_(tensor)


def _host_method(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if _recorder is not None:
            raise HostReadError(f"Tensor.{name}")
        return _HOST_METHODS[name](*args, **kwargs)

    return call


@contextlib.contextmanager
def _recording(recorder: _Recorder | None) -> Iterator[None]:
    global _recorder
    before = _recorder, launch.recorder
    _recorder, launch.recorder = recorder, recorder.record_launch if recorder else None
    try:
        yield
    finally:
        _recorder, launch.recorder = before


class CpuGraph:
    """Captures `function`. `outputs` is what it returned, which each replay fills anew."""

    def __init__(self, function: Callable[[], Any], pool: GraphMemoryPool) -> None:
        from triton.runtime.interpreter import InterpretedFunction

        recorder = _Recorder(pool)
        guards: dict[str, Any] = {name: _host_method(name) for name in _HOST_METHODS}
        with (
            patch.multiple(Tensor, **guards),
            patch.object(InterpretedFunction, "run", leaf(InterpretedFunction.run)),
            torch.no_grad(),
            _recording(recorder),
            recorder,
        ):
            self.outputs = function()
        self._storages = recorder.storages
        self._steps: list[Any] = []
        for in_python, run in itertools.groupby(recorder.steps, callable):
            steps: list[Any] = list(run)
            self._steps += steps if in_python else [launch.Launches(steps)]

    @torch.no_grad()
    def replay(self) -> Any:
        for step in self._steps:
            step()
        return self.outputs
