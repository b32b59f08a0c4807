"""With this folder on a server's PYTHONPATH, tests see inside its worker.

A request whose id starts with `probe` leaves a record in PROBE_FOLDER after each pass, and once
its first draft is made. One whose id starts with `probe-whole` is prefilled by the whole drafter.
Each of its drafted rounds also leaves a line: its length, its newest token and the drafts.

Each rank also gets a false clock. By the first rank's, drafting is free. By any other's, it is
ruinous.

Two faults can be planted in the target. While `probe-negated` decodes, the model's Python would
negate its output. With PROBE_HOST_READ set, it reads a tensor on the host.

With PROBE_HOST_LENGTHS set, attention asks for its lengths on the host, as FlashInfer does.
"""

import os
import runpy
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

_now, _sign, _calls, _records = [0], [1.0], Counter(), Counter()


def _count(owner, name, kind, callers=""):
    function = getattr(owner, name)

    def counted(*args, **kwargs):
        if sys._getframe(1).f_code.co_filename.endswith(callers):
            _calls[kind] += 1
        return function(*args, **kwargs)

    setattr(owner, name, counted)


def _plant(_module, _inputs, logits):
    if "PROBE_HOST_READ" in os.environ:
        logits.next_token_logits.max().item()
    logits.next_token_logits.mul_(_sign[0])


def _record(drafter, batch, rows, lengths, draft, **facts):
    import torch
    from sglang.srt.runtime_context import get_parallel

    runner = drafter.draft_runner
    for row in rows:
        name, length = batch.reqs[row].rid, int(lengths[row])
        if name.startswith("probe") and get_parallel().tp_rank == 0:
            slots = runner.req_to_token_pool.req_to_token[batch.req_pool_indices[row], :length]
            cache = [part[slots] for part in runner.token_to_kv_pool.get_kv_buffer(0)]
            first = [draft.topk_index[row].clone(), draft.hidden_states[row].clone()]
            if getattr(runner.model, "use_dsa", False):
                cache.append(runner.model.model.decoder.self_attn.indexer.keys[slots])
            if drafter.seed_dsa_topk_from_draft_extend:
                # The keys that the draft steps share, by position, as slots differ between runs.
                first.append(torch.isin(slots, draft.dsa_topk_indices[row]))
            _records[name] += 1
            file = Path(os.environ["PROBE_FOLDER"]) / f"{name}.{_records[name]:04}.pt"
            torch.save({"length": length, "cache": cache, "draft": first, **facts}, file)


def _install(module):
    import torch
    from sglang.srt.runtime_context import get_parallel

    from sgl_eagle.runtime.speculation import clock

    Worker, Drafter = module.EagleWorker, module.DraftWorker
    capture, forward = Worker.init_cuda_graphs, Worker.forward_batch_generation
    make_first_drafts, draft_chains = Drafter.make_first_drafts, Drafter.draft
    clock.time = SimpleNamespace(perf_counter=lambda: _now[0])

    def captured(worker):
        target, drafter = worker.target_worker.model_runner, worker.draft_worker.draft_runner
        target.model.logits_processor.register_forward_hook(_plant)
        capture(worker)
        worker._planner._clock._device = None
        if "PROBE_HOST_LENGTHS" in os.environ:
            type(target.attn_backend).needs_cpu_seq_lens = True
        for runner in (target, drafter):
            _count(runner.model.model, "forward", "python")
        _count(worker, "verify", "verifies")
        _count(torch.Tensor, "cpu", "waits", ("overlap_utils.py", "undrafted.py"))
        for state in worker.adaptive_controller._states.values():
            backend = state.draft_extend_attn_backend
            _count(backend, "init_forward_metadata", "drafter_plans")
            _count(backend, "init_forward_metadata_out_graph", "drafter_plans")

    def observed(worker, batch, *args, **kwargs):
        drafter, names = worker.draft_worker, [request.rid for request in batch.reqs]
        can_skip, decodes = drafter.can_skip_drafts, batch.forward_mode.is_decode()
        if not decodes and names[0].startswith("probe-whole"):
            drafter.can_skip_drafts = False
        _sign[0] = -1.0 if decodes and "probe-negated" in names else 1.0
        result = forward(worker, batch, *args, **kwargs)
        drafter.can_skip_drafts, depth = can_skip, worker.speculative_num_steps
        _now[0] += 1 + 10 * get_parallel().tp_rank * depth
        facts = {"kind": "round" if decodes else "prefill", "depth": depth, "calls": dict(_calls)}
        rows, draft = range(len(names)), result.next_draft_input
        _record(drafter, batch, rows, result.new_seq_lens, draft, **facts)
        _calls.clear()
        return result

    def first_drafts(drafter, batch, rows):
        make_first_drafts(drafter, batch, rows)
        _calls["first_drafts"] += 1
        _record(drafter, batch, rows, batch.seq_lens, batch.spec_info, kind="first draft")

    def chains(drafter, batch, *args, **kwargs):
        result = draft_chains(drafter, batch, *args, **kwargs)
        tokens = result.draft_token.view(len(batch.reqs), -1).tolist()
        for request, length, chain in zip(batch.reqs, batch.seq_lens.tolist(), tokens, strict=True):
            if request.rid.startswith("probe") and get_parallel().tp_rank == 0:
                with Path(os.environ["PROBE_FOLDER"], f"{request.rid}.chains").open("a") as file:
                    print(length, *chain, file=file)
        return result

    Worker.init_cuda_graphs, Worker.forward_batch_generation = captured, observed
    Drafter.make_first_drafts, Drafter.draft = first_drafts, chains


_after_import = runpy.run_path(str(Path(__file__).parents[1] / "after_import.py"))["after_import"]
_after_import("sgl_eagle.runtime.speculation.worker", _install)
