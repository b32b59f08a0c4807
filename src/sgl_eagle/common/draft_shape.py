"""The shape of a round's draft, which the launch plan and the server work out alike."""

DEFAULT_DEPTH = 3


def draft_shape(depth: int | None, topk: int | None, width: int | None) -> tuple[int, int, int]:
    """SGLang's speculative num_steps, eagle_topk and num_draft_tokens, with defaults for None."""
    topk = 1 if topk is None else topk
    if depth is None:
        depth = width - 1 if topk == 1 and width is not None else DEFAULT_DEPTH
    return depth, topk, depth * topk + 1 if width is None else width
