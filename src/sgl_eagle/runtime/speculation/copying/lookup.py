"""Runs the copy kernel from CUDA graphs, one for each power of two of the batch size.

The round's shape is an input, so the same graphs serve every depth. They are apart from the
drafter's and the target's, as some rounds run no draft graph and a grammar needs the drafts on the
host before the verify.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.distributed.parallel_state import graph_capture
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.utils.foundry_adapter import get_foundry_adapter
from torch import Tensor

from sgl_eagle.kernels.copy_drafts import COPY
from sgl_eagle.runtime.speculation.copying.table import upload
from sgl_eagle.runtime.speculation.kernels import copy_kernel


class LookupRunner:
    """SGLang's graph backends read `model_runner`, `device_module` and the output's rows."""

    def __init__(self, model_runner: Any, table: Tensor, max_steps: int, max_depth: int) -> None:
        self.model_runner = model_runner
        self.device_module = torch.get_device_module(model_runner.device)
        self._kernel: Any = copy_kernel()
        self._table, size = table, len(table)
        # The two settings and each request's row change seldom, and are uploaded together.
        self._control = table.new_full((2 + size,), -1)
        self._control_values = [0, 1]
        upload(self._control[:2], np.array(self._control_values, dtype=np.int32))
        self._lengths = table.new_zeros(size, dtype=torch.int64)
        self._chains = table.new_zeros((size, 1 + max_steps), dtype=torch.int64)
        self._drafts = table.new_zeros((size, max_depth), dtype=torch.int64)
        self._report = table.new_zeros((size, COPY + max_depth + 1))
        self._backend: Any = None
        has_graphs = not check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED)
        # Foundry saves and restores graphs, and knows only SGLang's runners.
        if has_graphs and not get_foundry_adapter().enabled:
            self._capture()

    def cuda_graph_output_rows(self, _output: None) -> None:
        """The kernel writes into this runner's buffers, so its graphs have no output."""

    cuda_graph_output_capacity_rows = cuda_graph_output_rows

    def _padded(self, requests: int) -> int:
        return min(1 << (requests - 1).bit_length(), len(self._table))

    def _launch(self, size: int) -> None:
        settings, rows = self._control[:2], self._control[2 : 2 + size]
        inputs = rows, self._lengths[:size], self._chains[:size], settings
        self._kernel(self._table, *inputs, self._drafts[:size], self._report[:size])

    def _capture(self) -> None:
        from sglang.srt.model_executor.runner.shape_key import ShapeKey
        from sglang.srt.model_executor.runner_backend.utils import resolve_decode_backend
        from sglang.srt.model_executor.runner_utils.pool import (
            get_or_create_global_graph_capture_stream,
        )

        self._backend = backend = resolve_decode_backend(self)
        sizes = sorted({self._padded(n + 1) for n in range(len(self._table))}, reverse=True)
        self._keys = {size: ShapeKey(size) for size in sizes}
        stream = get_or_create_global_graph_capture_stream()
        with graph_capture(stream=stream) as context, backend.capture_session(context.stream):
            for size, key in self._keys.items():
                backend.capture_one(key, partial(self._launch, size))

    def __call__(
        self, batch: Any, rows: list[int], chains: Tensor, min_match: int
    ) -> tuple[Tensor, Tensor]:
        """The drafts and the report, until the next call. `chains` is [batch, 1 + steps]."""
        requests, width = chains.shape
        size = self._padded(requests)
        control = [width - 1, min_match, *rows, *[-1] * (size - requests)]
        if control != self._control_values:
            self._control_values = control
            upload(self._control[: len(control)], np.array(control, dtype=np.int32))
        self._lengths[:requests] = batch.seq_lens
        self._chains[:requests, :width] = chains
        if self._backend is None:
            self._launch(size)
        else:
            with self._backend.replay_session():
                self._backend.replay(self._keys[size], batch)
        return self._drafts[:requests], self._report[:requests]
