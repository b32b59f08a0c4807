"""How SGLang reads a drafter's config. Argument resolution imports this, so it has no torch."""

from typing import Any


class LayerOutputs(list[int]):
    """Layer ids that name layers' outputs. Given a plain list, some targets guess from its ids."""

    name_outputs = True


def mark_layer_outputs(aux_config: Any) -> None:
    """Make every target take the ids in SGLang's `SpecAuxHiddenStateConfig` for layers' outputs."""
    ids = aux_config.eagle_aux_hidden_state_layer_ids
    aux_config.eagle_aux_hidden_state_layer_ids = LayerOutputs(ids)


def extend_context(hf_config: Any, own_length: int, target_length: int | None) -> int:
    """Raise a drafter's context length to the target's if that is longer, and return it."""
    if target_length is None or target_length <= own_length:
        return own_length
    hf_config.max_position_embeddings = target_length
    return target_length
