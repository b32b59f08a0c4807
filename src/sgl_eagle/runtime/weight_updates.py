"""Which weight updates a speculating server must refuse, before anything is written.

The answers depend only on the server's arguments, so all ranks refuse together.
"""

from typing import Any

from sglang.srt.runtime_context import get_spec

_RESTART = "Nothing was changed. Restart the server on the new weights"


def refusal(worker: Any, selector: str, recaptures: bool = False) -> str | None:
    """`worker` is the speculative one, if any. `selector` is `target`, `draft` or `all`."""
    if worker is None:
        return None
    spec = get_spec()
    if selector == "all" and _has_own_checkpoint(worker):
        return (
            "The drafter has a checkpoint of its own, and this update would load the target's "
            f"weights into it. {_RESTART}, or update the target alone with selector=target."
        )
    if selector != "draft" and spec.speculative_token_map and spec.speculative_algorithm == "EAGLE":
        return (
            "With --speculative-token-map the drafter holds a copy of the target's LM head, which "
            f"would go stale. {_RESTART}."
        )
    if recaptures and spec.speculative_adaptive:
        return (
            "recapture_cuda_graph would renew the graphs of only one draft depth. "
            f"{_RESTART}, or leave that field out."
        )
    return None


def _has_own_checkpoint(worker: Any) -> bool:
    """An MTP head is read from the target's checkpoint, so one update renews both."""
    target = worker.target_worker.model_runner.model_config.model_path
    runners = worker.weight_update_runners()
    return any(runner.model_config.model_path != target for _, runner in runners)
