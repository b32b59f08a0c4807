"""Compiling a kernel, and running kernels one after another on torch's OpenMP threads.

A launch is a row of 64-bit words: the kernel's address, then its arguments. So a graph replays any
number of launches in one call, with no Python between them.
"""

import ctypes
import hashlib
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.unsafe.ndarray import to_fixed_tuple
from torch import Tensor

from sgl_eagle.common.cache import cache_dir

Floats = Annotated[Any, types.CPointer(types.float32)]
Bfloats = Annotated[Any, types.CPointer(types.uint16)]
Bytes = Annotated[Any, types.CPointer(types.int8)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Bools = Annotated[Any, types.CPointer(types.uint8)]
# A float, as the bits of a float32 in a word. `as_float` reads it.
FloatBits = int

_ARGUMENTS = 21
_WORDS = 1 + _ARGUMENTS
# A program is a header and then its launches. These are offsets in the header, and its length.
# _CLAIMED and _DONE count parts, and start at zero.
_CLAIMED, _DONE, _PARTS, _COUNT, _YIELD_AT, _HEADER = 0, 1, 8, 9, 10, 16
# A waiting thread spins for about 10 microseconds and then yields, as the thread that it waits for
# has probably been preempted.
_SPINS = 20_000
_TORCH = ctypes.CDLL(torch._C.__file__)
_YIELD = ctypes.cast(_TORCH.sched_yield, ctypes.c_void_p).value or 0
_parallel = _TORCH.GOMP_parallel
_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

# Numba notices a change to a kernel's own file, but not to the helpers that it inlines.
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
numba.config.CACHE_DIR = str(cache_dir() / "cpu-kernels" / hashlib.sha256(_SOURCES).hexdigest())

# While a graph is being captured, this gets each launch with its tensors, in place of a run.
recorder: Callable[[list[int], list[Tensor]], None] | None = None

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
inline = numba.njit(forceinline=True, **_OPTIONS)


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    def emit(_context: Any, builder: Any, _types: Any, values: Any) -> Any:
        return builder.bitcast(builder.trunc(values[0], ir.IntType(32)), ir.FloatType())

    return types.float32(types.int64), emit


@intrinsic
def _call(_: Any, address: Any, words: Any) -> Any:
    """Call a C function of integers and pointers. It ignores the words that it does not take."""

    def emit(_context: Any, builder: Any, _types: Any, values: Any) -> Any:
        arguments = [builder.extract_value(values[1], n) for n in range(len(words))]
        signature = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(words))
        return builder.call(builder.inttoptr(values[0], signature.as_pointer()), arguments)

    return types.int32(types.int64, words), emit


@intrinsic
def _atomic_load(_: Any, words: Any, index: Any) -> Any:
    def emit(_context: Any, builder: Any, _types: Any, values: Any) -> Any:
        return builder.load_atomic(builder.gep(values[0], values[1:]), "acquire", 8)

    return types.int64(words, types.int64), emit


@intrinsic
def _try_increment(_: Any, words: Any, index: Any, seen: Any) -> Any:
    """Compare-and-swap: add one to a counter if it is still `seen`, and say whether it was."""

    def emit(_context: Any, builder: Any, _types: Any, values: Any) -> Any:
        counter, seen = builder.gep(values[0], values[1:2]), values[2]
        swap = builder.cmpxchg(counter, seen, builder.add(seen, seen.type(1)), "seq_cst")
        return builder.extract_value(swap, 1)

    return types.boolean(words, types.int64, types.int64), emit


class CpuKernel:
    """Decorates a function of (part, parts, *arguments), whose parts run in parallel.

    A call passes the arguments: a tensor or None for a pointer, and a float for `FloatBits`.
    """

    _runs_during_capture = False

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @cached_property
    def compiled(self) -> Any:
        hints = get_type_hints(self._function, include_extras=True)
        del hints["return"]
        words = [types.int64 if hint is int else hint.__metadata__[0] for hint in hints.values()]
        return numba.cfunc(types.none(*words), cache=True, **_OPTIONS)(self._function)

    def _launch(self, arguments: Sequence[Tensor | float | None]) -> list[int]:
        return [self.compiled.address, *map(_word, arguments), *[0] * (_ARGUMENTS - len(arguments))]

    def run_serially(self, *arguments: Tensor | float | None) -> None:
        """Run as one part, on the calling thread. A graph must record the caller as a leaf."""
        Launches([self._launch(arguments)])(threads=1)

    def __call__(self, *arguments: Tensor | float | None) -> None:
        launch = self._launch(arguments)
        if recorder is None or self._runs_during_capture:
            Launches([launch])()
        if recorder is not None:
            recorder(launch, [each for each in arguments if isinstance(each, Tensor)])


class IndexKernel(CpuKernel):
    """Writes indices. It runs during graph capture too, as torch's operations then use them."""

    _runs_during_capture = True


def _word(argument: Tensor | float | None) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return int(argument or 0)


@CpuKernel
def _work(program: Longs) -> None:
    """Claim and run parts of the current launch. A barrier would wait for preempted threads."""
    parts, spins = program[_PARTS], 0
    while True:
        ticket = _atomic_load(program, _CLAIMED)
        launch, part = divmod(ticket, parts)
        if launch == program[_COUNT]:
            return
        if _atomic_load(program, _DONE) >= launch * parts and _try_increment(
            program, _CLAIMED, ticket
        ):
            at, spins = _HEADER + launch * _WORDS, 0
            arguments = to_fixed_tuple(numba.carray(program, at + _WORDS)[at + 1 :], _ARGUMENTS)
            _call(program[at], (part, parts, *arguments))
            while not _try_increment(program, _DONE, _atomic_load(program, _DONE)):
                pass
        else:
            spins += 1
            if spins > _SPINS:
                _call(program[_YIELD_AT], ())


class Launches:
    """A call runs the launches in order: each starts when the one before it has ended."""

    def __init__(self, launches: Sequence[list[int]]) -> None:
        self._program = program = array("q", bytes(8 * _HEADER))
        program[_COUNT], program[_YIELD_AT] = len(launches), _YIELD
        for launch in launches:
            program.extend(launch)

    def __call__(self, threads: int | None = None) -> None:
        program = self._program
        program[_CLAIMED] = program[_DONE] = 0
        program[_PARTS] = threads = threads or torch.get_num_threads()
        _parallel(_work.compiled.address, program.buffer_info()[0], threads, 0)


@inline
def share(count: int, part: int, parts: int) -> range:
    """This part's share of `count` items."""
    return range(count * part // parts, count * (part + 1) // parts)
