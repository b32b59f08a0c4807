"""The server's half of `drafter extract`: each prompt's hidden states go to a file, not to JSON."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

SPOOL_VARIABLE = "SGL_EAGLE_SPOOL"

_chunks: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {}


def spool_file(folder: Path, request_id: str) -> Path:
    return folder / f"{request_id.encode().hex()}.safetensors"


def spool_prefill(request: Any, output: Any, rows: slice, last_chunk: bool) -> bool:
    """Take one prefill chunk of a request. False if this server does not spool."""
    folder = os.environ.get(SPOOL_VARIABLE)
    if folder is None or not request.return_hidden_states:
        return False
    from sglang.srt.runtime_context import get_parallel

    if get_parallel().attn_tp_rank == 0:
        states = (output.hidden_states[rows], output.last_hidden_states[rows])
        layers, final = (state.to("cpu", torch.bfloat16, copy=True) for state in states)
        _chunks.setdefault(request.rid, []).append((layers, final))
        if last_chunk:
            layers, final = map(torch.cat, zip(*_chunks.pop(request.rid), strict=True))
            save_file({"layers": layers, "final": final}, spool_file(Path(folder), request.rid))
    return True
