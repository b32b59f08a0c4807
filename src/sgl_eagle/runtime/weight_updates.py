"""Which weight updates a speculating server must refuse, before anything is written.

The answers depend only on the server's arguments, so all ranks and pipeline stages refuse together.
"""

from functools import cache

from sglang.srt.runtime_context import get_model, get_spec

_RESTART = "Nothing was changed. Restart the server on the new weights"


def refusal(selector: str, recaptures: bool = False) -> str | None:
    """`selector` is `target`, `draft` or `all`."""
    spec = get_spec()
    if spec.speculative_algorithm is None:
        return None
    if _drafter_has_own_checkpoint() and selector != "target":
        return (
            "The drafter has a checkpoint of its own and shares the target's embedding, so this "
            f"update would write one model's weights into the other. {_RESTART}. Or update the "
            "target alone: /begin_weight_update, then /update_weights_from_tensor or "
            "/update_weights_from_distributed, each with selector=target, then /end_weight_update."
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


@cache  # An update changes the target's path, but the first call comes before any.
def _drafter_has_own_checkpoint() -> bool:
    """An MTP head is read from the target's checkpoint, so one update renews both."""
    return get_spec().speculative_draft_model_path not in (None, get_model().model_path)
