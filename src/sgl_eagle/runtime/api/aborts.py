"""Which requests an abort ends.

SGLang runs each prompt of a batch, and each parallel sample, as a request with an id of its own.
Those ids do not show whose they are: `job_1` may be a prompt of `job`, or someone else's request.
So each member records its parent, and the scheduler is only ever sent exact ids.
"""

import uuid
from typing import Any


def record_members(manager: Any, request: Any, given_rid: Any, states: dict[str, Any]) -> None:
    """Tie a batch's prompts to it. Parallel samples are copies of them, and so inherit the tie."""
    if request.is_single:
        return
    request.batch_key = uuid.uuid4()
    is_named = isinstance(given_rid, str)
    is_aborted = is_named and manager.pending_aborts.consume(given_rid)
    for rid, state in states.items():
        state.obj.batch_key = request.batch_key
        state.obj.parent_rid = given_rid if is_named else rid
        state.abort_sent |= is_aborted


def _members(manager: Any, tie: str, value: Any) -> list[str]:
    states = manager.rid_to_state.items()
    return [rid for rid, state in states if getattr(state.obj, tie, None) == value]


def abort_members(manager: Any, rid: str) -> bool:
    """Returns whether this HTTP worker holds any."""
    members = _members(manager, "parent_rid", rid)
    for member in members:
        manager.abort_request(member)
    return bool(members)


def abort_with_members(manager: Any, rid: str, abort_all: bool) -> None:
    # SGLang remembers an id that it does not hold, and would end the next request to use it.
    if abort_all or not abort_members(manager, rid) or rid in manager.rid_to_state:
        manager.abort_request(rid=rid, abort_all=abort_all)


def tell_every_worker(router: Any, abort: Any) -> None:
    """Only the HTTP worker that took a request knows its members."""
    for worker in router.all_worker_ipcs:
        router.socket_mapping.send_output(worker, abort)


def abort_abandoned(manager: Any, request: Any) -> None:
    """End what is left of a closed stream. By now, a newer request may have its id."""
    if key := getattr(request, "batch_key", None):
        for member in _members(manager, "batch_key", key):
            manager.abort_request(member)
    elif getattr(request, "is_single", False):
        state = manager.rid_to_state.get(request.rid)
        if state is not None and state.obj is request:
            manager.abort_request(request.rid)
