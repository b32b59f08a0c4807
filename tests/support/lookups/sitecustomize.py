"""With this folder on its PYTHONPATH, a server audits its copy drafts and likes wide rounds.

Each lookup is repeated in plain Python on the request's own tokens, and the scheduler stops if the
two differ. Every round takes the same time by a false clock, so the widest is always the best.
"""

import runpy
from pathlib import Path
from types import SimpleNamespace

_SUPPORT = Path(__file__).parents[1]


def _install(module):
    from sgl_eagle.runtime.speculation import clock

    by_the_rule = runpy.run_path(str(_SUPPORT / "copy_cases.py"))["by_the_rule"]
    Worker, now, requests = module.EagleWorker, [0], {}
    look_up, on_verified = Worker._look_up_copies, Worker._on_verified
    clock.time = SimpleNamespace(perf_counter=lambda: now[0])

    def looked_up(worker, batch, round_):
        if worker._planner is not None:
            worker._planner._clock._device = None
        now[0] += 1
        if pending := look_up(worker, batch, round_):
            requests[id(pending)] = [(each, each.retraction_count) for each in batch.reqs]
        return pending

    def audited(worker, round_, result):
        on_verified(worker, round_, result)
        if (pending := result.pending_lookup) is None:
            return
        for (request, retractions), found in zip(
            requests.pop(id(pending)), result.lookups, strict=True
        ):
            if not request.finished() and request.retraction_count == retractions:
                *history, root = [*request.origin_input_ids, *request.output_ids]
                _, (match, _, _, _, *copy) = by_the_rule(history, root, [], 1, len(found.copy) - 1)
                assert (found.match, found.copy) == (match, copy), f"{found} for {history}, {root}"

    Worker._look_up_copies, Worker._on_verified = looked_up, audited


_after_import = runpy.run_path(str(_SUPPORT / "after_import.py"))["after_import"]
_after_import("sgl_eagle.runtime.speculation.worker", _install)
