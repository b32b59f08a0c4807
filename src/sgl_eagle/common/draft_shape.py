"""The shape of a round's draft, which the launch plan and the server work out alike."""

import math

DEFAULT_DEPTH = 3
# SGLang's name for `--drafter copy`, as a value of --speculative-algorithm.
COPY_ALGORITHM = "COPY"
# The drafts in a wide round, which only copies can fill.
WIDE_DEPTHS = (7, 15)
# The most rows in a wide round's batch. This bounds the graphs that wide rounds add.
WIDE_ROWS = 128
# The widest round that SGLang has checked DeepGEMM's sparse indexer at, and that SynthID takes.
LIMITED_WIDTH = 8


def draft_shape(depth: int | None, topk: int | None, width: int | None) -> tuple[int, int, int]:
    """SGLang's speculative num_steps, eagle_topk and num_draft_tokens, with defaults for None."""
    topk = 1 if topk is None else topk
    if topk == 1 and width is not None and (depth is None or 1 < width <= depth):
        depth = width - 1
    depth = DEFAULT_DEPTH if depth is None else depth
    return depth, topk, depth * topk + 1 if width is None or topk == 1 else width


def wide_depths(deepest: int, max_width: int | None, is_limited: bool = False) -> list[int]:
    """The depths beyond the drafter's that `auto` may verify, within an explicit width."""
    widest = min(max_width or math.inf, LIMITED_WIDTH if is_limited else math.inf)
    depths = {int(min(depth, widest - 1)) for depth in WIDE_DEPTHS}
    return sorted(depth for depth in depths if depth > deepest)


def widest_batch(depth: int) -> int:
    """The most requests in a wide round. It is a power of two, so it ends a bucket of load."""
    return WIDE_ROWS >> depth.bit_length()
