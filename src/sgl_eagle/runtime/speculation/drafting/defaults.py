"""Which drafters tune their depth unasked. Argument resolution imports this."""

import logging
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view

from sgl_eagle.common.draft_shape import COPY_ALGORITHM
from sgl_eagle.common.mtp import switches_depth
from sgl_eagle.runtime.adapter import BEFORE_1

logger = logging.getLogger(__name__)


def default_mode(server_args: Any) -> str:
    """`auto` or `on`. Some models' own heads have backends that are built for one depth."""
    given = resolving_view(server_args)
    if given.speculative_algorithm in ("EAGLE3", COPY_ALGORITHM):
        return "auto"
    architecture = model_config_of(server_args).hf_config.architectures[0]
    named = (
        given.prefill_attention_backend or given.attention_backend,
        given.decode_attention_backend or given.attention_backend,
        given.speculative_draft_attention_backend,
    )
    backends = sorted(set(filter(None, named)))
    if not BEFORE_1 and switches_depth(architecture, backends):
        return "auto"
    where = "SGLang 0.5.23" if BEFORE_1 else " and ".join(backends) or "its default attention"
    logger.info(
        "Drafting at a fixed depth: %s's drafter is not known to switch depth on %s. "
        "--speculation auto tries it.",
        architecture,
        where,
    )
    return "on"
