"""How long decode rounds take, without ever waiting for the device."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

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


class RoundClock:
    """A round is timed from the end of the forward pass before it, to count the scheduler's work.

    That pass is its requests' prefill or their last round, so no idle time is counted. A prefill
    may follow idle time, so it is timed from its own start.
    """

    def __init__(self, device: str) -> None:
        self._device: Any = None if device == "cpu" else torch.get_device_module(device)
        self._marks: deque[tuple[Any, Round | None, bool]] = deque()

    def mark(self, ended: Round | None, is_start: bool = False) -> None:
        """Call on the forward stream after every pass, with None for a prefill, and before one."""
        event = self._device.Event(enable_timing=True) if self._device else _HostEvent()
        event.record()
        self._marks.append((event, ended, is_start))

    def finished(self) -> Iterator[tuple[Round | None, float]]:
        """The passes that the device has finished since the last call, with their seconds."""
        while len(self._marks) > 1 and self._marks[1][0].query():
            start, *_ = self._marks.popleft()
            end, ended, is_start = self._marks[0]
            if not is_start:
                yield ended, start.elapsed_time(end) / 1000
