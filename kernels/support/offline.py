"""Without a GPU: compile a call's launches, read their resource usage, and count its loads."""

import importlib
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

# The bytes of shared memory that a block may use, by compute capability.
SHARED_LIMITS = {90: 232_448, 100: 232_448, 120: 101_376}


@dataclass(frozen=True)
class Binary:
    name: str
    capability: int
    warps: int
    registers: int
    spilled_bytes: int  # per thread: its stack and its local memory
    shared_bytes: int
    key: str  # Triton's hash, which tells a kernel's variants apart

    @property
    def fits(self) -> bool:
        return not self.spilled_bytes and self.shared_bytes <= SHARED_LIMITS[self.capability]


@dataclass(frozen=True)
class KernelLaunch:
    name: str
    programs: int | None = None  # the grid's size, or None for a torch operator
    binary: Binary | None = None


class _TorchLaunches(TorchDispatchMode):
    """Records the torch operators that do work on a device: all but views and bare allocations."""

    def __init__(self, launches: list[KernelLaunch]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view and not re.search("empty|unsafe_view", op.name()):
            self._launches.append(KernelLaunch(op.name()))
        return op(*args, **(kwargs or {}))


def compile_launches(call: Callable[[], object], capability: int) -> list[KernelLaunch]:
    """Run a launcher on CPU tensors, with each Triton launch compiled and not run.

    Triton's own JIT specialises the arguments, so the binaries are those that a GPU would get. The
    process must not be using the interpreter.
    """
    launches: list[KernelLaunch] = []
    run = triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # the key of the JIT's cache
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        compiled = run(function, *args, grid=grid, warmup=True, **kwargs)
        x, y, z = (*grid, 1, 1)[:3]
        launches.append(
            KernelLaunch(compiled.name, x * y * z, _resource_usage(compiled, capability))
        )

    jit = importlib.import_module("triton.runtime.jit")
    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        _TorchLaunches(launches),
    ):
        call()
    return launches


def count_passes(call: Callable[[], object], tensor: Tensor) -> float:
    """How many times over a launcher's kernels read a dense tensor. Needs the interpreter."""
    from triton.runtime.interpreter import interpreter_builder as builder

    load, start, read = builder.create_masked_load, tensor.data_ptr(), 0

    def counting(ptrs: Any, mask: Any, *rest: Any) -> Any:
        nonlocal read
        read += int(((ptrs.data >= start) & (ptrs.data < start + tensor.nbytes) & mask.data).sum())
        return load(ptrs, mask, *rest)

    with mock.patch.object(builder, "create_masked_load", counting):
        call()
    return read / tensor.numel()


@cache
def _resource_usage(compiled: Any, capability: int) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", report)}
    return Binary(
        compiled.name,
        capability,
        compiled.metadata.num_warps,
        usage["REG"],
        usage["STACK"] + usage["LOCAL"],
        compiled.metadata.shared,
        compiled.hash,
    )
