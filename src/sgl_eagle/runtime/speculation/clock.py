"""How long passes take, without ever waiting for the device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from sgl_eagle.runtime.speculation.policy.depths import Round


class _HostEvent:
    """A CUDA event's interface for a CPU, whose work is done when a call returns."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time - self._time)


class Timing(NamedTuple):
    round: Round | None  # None for a prefill
    seconds: float
    # The part of those that was spent in `RoundClock.overhead`.
    overhead: float


class RoundClock:
    """A round is timed from the end of the forward pass before it, to count the scheduler's work.

    That pass is its requests' prefill or their last round, so no idle time is counted. Every call
    is made on the forward stream.
    """

    def __init__(self, device: str) -> None:
        self._device: Any = None if device == "cpu" else torch.get_device_module(device)
        self._start: Any = None
        self._spans: list[tuple[Any, Any]] = []
        self._passes: deque[tuple[Round | None, Any, Any, list[tuple[Any, Any]]]] = deque()

    def _event(self) -> Any:
        event = self._device.Event(enable_timing=True) if self._device else _HostEvent()
        event.record()
        return event

    def restart(self) -> None:
        """Call before a prefill, which may follow idle time."""
        self._start = self._event()

    @contextmanager
    def overhead(self) -> Iterator[None]:
        start = self._event()
        yield
        self._spans.append((start, self._event()))

    def mark(self, ended: Round | None) -> None:
        """Call after every pass, with None for a prefill."""
        end = self._event()
        if self._start is not None:
            self._passes.append((ended, self._start, end, self._spans))
        self._start, self._spans = end, []

    def finished(self) -> Iterator[Timing]:
        """The passes that the device has finished since the last call."""
        while self._passes and self._passes[0][2].query():
            ended, start, end, spans = self._passes.popleft()
            overhead = sum(before.elapsed_time(after) for before, after in spans)
            yield Timing(ended, start.elapsed_time(end) / 1000, overhead / 1000)
