"""With this folder on a server's PYTHONPATH, tests see inside its worker.

A request whose id starts with `probe` leaves the drafter's state after each pass in PROBE_FOLDER.
One whose id starts with `probe-whole` is prefilled by the whole drafter. For `probe-late`, which
ends before drafting resumes, the CPU's backlog of rows is written first.

Each rank also gets a false clock. By the first rank's, drafting is free. By any other's, it is
ruinous.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace


def _drafter_state(worker, batch, result, row):
    runner = worker.draft_worker.draft_runner
    length = int(result.new_seq_lens[row])
    slots = runner.req_to_token_pool.req_to_token[batch.req_pool_indices[row], :length]
    draft = result.next_draft_input
    return {
        "length": length,
        "depth": worker.speculative_num_steps,
        "kv_only": worker.draft_worker.kv_only,
        "cache": [part[slots] for part in runner.token_to_kv_pool.get_kv_buffer(0)],
        "draft": [draft.topk_index[row].clone(), draft.hidden_states[row].clone()],
    }


def _install(module):
    import torch

    from sgl_eagle.speculation import clock

    forward, passes, now = module.EagleWorker.forward_batch_generation, {}, [0]
    clock.time = SimpleNamespace(perf_counter=lambda: now[0])

    def observed(worker, batch, *args, **kwargs):
        rank, drafter = module.get_parallel().tp_rank, worker.draft_worker
        now[0] += 1 + 10 * rank * worker.speculative_num_steps
        can_skip = drafter.can_skip_drafts
        if batch.forward_mode.is_extend() and batch.reqs[0].rid.startswith("probe-whole"):
            drafter.can_skip_drafts = False
        result = forward(worker, batch, *args, **kwargs)
        drafter.can_skip_drafts = can_skip
        if any(request.rid == "probe-late" for request in batch.reqs):
            drafter.write_backlog()
        for row, request in enumerate(batch.reqs):
            if request.rid.startswith("probe") and rank == 0:
                states = passes.setdefault(request.rid, [])
                states.append(_drafter_state(worker, batch, result, row))
                file = Path(os.environ["PROBE_FOLDER"]) / f"{request.rid}.{len(states):04}.pt"
                torch.save(states[-1], file)
        return result

    module.EagleWorker.forward_batch_generation = observed


class _AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "sgl_eagle.speculation.worker":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _install(module))
        return spec


sys.meta_path.insert(0, _AfterImport)
