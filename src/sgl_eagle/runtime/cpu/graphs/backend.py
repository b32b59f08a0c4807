"""What SGLang's decode, verify, draft and draft-extend runners record with on a CPU."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend

from sgl_eagle.runtime.cpu.graphs.capture import CpuGraph
from sgl_eagle.runtime.cpu.graphs.pool import GraphMemoryPool
from sgl_eagle.runtime.cpu.kernels import launch

_POOL = GraphMemoryPool()


class CpuGraphBackend(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self) -> None:
        self._graphs: dict[Any, CpuGraph] = {}

    def prepare_capture_forward(self, model: Any, enable_compile: bool, **options: Any) -> Any:
        return super().prepare_capture_forward(model, False, **options)

    def capture_session(self, stream: Any) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def capture_one(
        self,
        shape_key: Any,
        forward_fn: Callable[[], Any],
        capture_inputs: Any = None,
        post_warmup_hook: Callable[[], None] | None = None,
    ) -> None:
        # What a model sets up on its first pass must stay out of the graph and its pool.
        if not self._graphs:
            with patch.object(launch, "recorder", lambda *_: None):  # Warm-up skips kernels.
                forward_fn()
            if post_warmup_hook is not None:
                post_warmup_hook()
        self._graphs[shape_key] = CpuGraph(forward_fn, _POOL)

    def can_run(self, forward_batch: Any, shape_key: Any) -> bool:
        return shape_key in self._graphs

    def replay_session(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def replay(self, shape_key: Any, static_forward_batch: Any, **_: Any) -> Any:
        return self._graphs[shape_key].replay()

    def cleanup(self) -> None:
        self._graphs.clear()
