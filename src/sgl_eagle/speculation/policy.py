"""How deep to draft. Implements SGLang's `AdaptiveSpecPolicy` protocol and imports none of it."""

from dataclasses import dataclass

DEFAULT_DEPTH = 3


def draft_shape(depth: int | None, topk: int | None, width: int | None) -> tuple[int, int, int]:
    """Steps, branches per step and tokens verified per round, with defaults for those left out."""
    topk = 1 if topk is None else topk
    if depth is None:
        depth = width - 1 if topk == 1 and width is not None else DEFAULT_DEPTH
    return depth, topk, depth * topk + 1 if width is None else width


@dataclass
class ThresholdPolicy:
    """Draft at a fixed depth, except for a batch larger than the threshold.

    The choice depends on the batch size alone, so tensor-parallel ranks always agree.
    """

    depth: int
    threshold: int
    graph_sizes: list[int] | None = None

    @property
    def candidate_steps(self) -> list[int]:
        return [0, self.depth]

    def get_steps_for_batch(self, batch_size: int) -> int:
        return self.depth if batch_size <= self.threshold else 0

    def on_verify_complete(self, num_correct_drafts_per_req: list[int], batch_size: int) -> None:
        """Acceptance has no say."""

    def set_cuda_graph_bs(self, cuda_graph_bs: list[int] | None) -> None:
        self.graph_sizes = sorted(cuda_graph_bs) if cuda_graph_bs else None

    def cuda_graph_bs_for_step(self, step: int) -> list[int] | None:
        """The graphs that `step` can replay. A batch is padded up to the next captured size."""
        sizes = self.graph_sizes
        if sizes is None:
            return None
        if step == 0:
            # SGLang cannot build a graph runner with no sizes.
            return [size for size in sizes if size > self.threshold] or sizes[-1:]
        return sizes[: sum(size < self.threshold for size in sizes) + 1]
