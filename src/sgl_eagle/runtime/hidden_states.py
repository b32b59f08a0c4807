"""A prompt's hidden states, one row per token however it was prefilled.

They go into the response. Under `drafter extract` they go to a file instead, as tensors.
"""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from sgl_eagle.common.spool import SPOOL_VARIABLE, spool_file
from sgl_eagle.runtime.speculation.drafting.config import mark_layer_outputs


def name_outputs(config: Any) -> None:
    """`drafter extract` names layers by their outputs, as `serve` will, whatever the family."""
    if os.environ.get(SPOOL_VARIABLE):
        mark_layer_outputs(config)


def capture_prefill(request: Any, output: Any, rows: slice, last_chunk: bool) -> None:
    """Take one prefill chunk of a request that asked for all its hidden states."""
    from sglang.srt.runtime_context import get_parallel

    if request.hidden_states:
        # The request was retracted and is being prefilled again. Only its last token is new.
        if last_chunk:
            request.hidden_states.append(output.hidden_states[rows][-1].tolist())
        return
    spool = os.environ.get(SPOOL_VARIABLE)
    states = {"layers": output.hidden_states[rows]}
    if spool:
        if get_parallel().attn_tp_rank != 0:  # Every rank of the group holds the same rows.
            return
        states["final"] = output.last_hidden_states[rows]
        states = {name: state.bfloat16() for name, state in states.items()}
    chunks = request.hidden_state_chunks
    chunks.append({name: state.to("cpu", copy=True) for name, state in states.items()})
    if not last_chunk:
        return
    # A prefill that was given up midway starts again, so the prompt is the last rows.
    length = len(request.origin_input_ids)
    states = {name: torch.cat([chunk[name] for chunk in chunks])[-length:] for name in states}
    chunks.clear()
    if spool:
        save_file(states, spool_file(Path(spool), request.rid))
    else:
        request.hidden_states.append(states["layers"].tolist())
