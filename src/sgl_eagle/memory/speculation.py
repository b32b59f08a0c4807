"""What speculation adds to a GPU beside the drafter's weights and cache, and how far it may go.

The server and the launch plan both ask here, so they agree on the largest drafted batch.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sgl_eagle.common.draft_shape import COPY_ALGORITHM, widest_batch
from sgl_eagle.common.mtp import SWITCHING_BACKENDS
from sgl_eagle.memory.attention import MIB, Buffer, Graphs, Pass, attention_buffers, total_size
from sgl_eagle.memory.model_specs import ModelSpec

GIB = 2**30
DEFAULT_BUDGET_GIB = 3.0
# The share of the budget that is held back for the small buffers, which are not counted.
BUDGET_MARGIN = 0.01
# SGLang's own limit when it speculates. Its worker is a baseline, so by default it gets no less.
STOCK_REQUESTS = 48
# The driver's copy of a graph. SGLang reserves 8 MiB for one of a model of some 60 layers.
_GRAPH_BYTES_PER_LAYER = MIB // 8
# The partial results of `verify_attention`, at a few hundred requests.
_VERIFY_WORKSPACE = 32 * MIB
# An EAGLE-3 drafter takes the hidden states of this many of the target's layers.
_EAGLE3_STATES = 3


def default_graph_sizes(largest: int, speculates: bool) -> list[int]:
    """The batch sizes that SGLang captures on a GPU."""
    if speculates:
        steps = (1, 9, 1), (10, 33, 2), (40, 65, 4), (72, 257, 8), (272, largest, 16)
    else:
        steps = (1, 3, 1), (4, 13, 4), (16, 257, 8), (272, 512, 16), (512, largest, 32)
    return up_to([size for step in steps for size in range(*step)] + [largest], largest)


def default_request_limit(kv_tokens: int | None, context: int) -> int:
    """SGLang's, for a KV cache of this size. For one of unknown size, the most that it can be."""
    if kv_tokens is None:
        return 4096
    return max(min(max(kv_tokens * 512 // context, 2048), 4096, kv_tokens // 2), 1)


def up_to(sizes: Sequence[int], limit: int) -> list[int]:
    """What SGLang captures of the sorted `sizes` under a request limit."""
    return sorted({min(size, limit) for size in sizes})


def sizes_serving(sizes: Sequence[int], batch: int) -> list[int]:
    """Those of the sorted `sizes` that batches up to `batch` replay. One is padded to the next."""
    return list(sizes[: bisect.bisect_left(sizes, batch) + 1])


@dataclass(frozen=True)
class Serving:
    """The target as it is served, on one GPU."""

    model: ModelSpec
    # Its attention backend, or those for prefill and for decode.
    backends: frozenset[str]
    # The GPUs that share its attention heads.
    ranks: int
    context: int
    page_size: int
    # The most requests that one scheduler may run, and the batch sizes of its decode graphs.
    request_limit: int
    graph_sizes: Sequence[int]
    # The most tokens in a prefill graph, or 0.
    prefill_graph_tokens: int
    # Whether sparse attention runs TensorRT-LLM's kernels, whose FP8 cache has no scales.
    trtllm_sparse: bool

    def graphs(self, pass_: Pass, sizes: Sequence[int], width: int = 1, depth: int = 0) -> Graphs:
        shape = self.ranks, self.context, self.page_size, sizes, width, depth
        return Graphs(pass_, self.model, *shape)

    def buffers(self, graphs: Graphs) -> Iterator[Buffer]:
        for backend in self.backends:
            yield from attention_buffers(backend, graphs)
        yield Buffer(graphs.tokens * self.model.vocabulary * 4, "logits")
        # Runners with as many tokens share their input embeddings.
        yield Buffer(graphs.tokens * self.model.hidden * 2, f"inputs of {graphs.tokens} tokens")

    @property
    def plain_sizes(self) -> list[int]:
        """The graphs of the same server with speculation off."""
        sizes = self.graph_sizes
        if sizes and list(sizes) == default_graph_sizes(sizes[-1], speculates=True):
            sizes = default_graph_sizes(sizes[-1], speculates=False)
        return up_to(sizes, self.request_limit)

    @property
    def plain_buffers(self) -> int:
        graphs = self.graphs(Pass.DECODE, self.plain_sizes)
        # Plain serving is SGLang's own, where these keep a table of slots that they never read.
        unread = len(self.backends & {"trtllm_mla", "cutedsl_mla"}) * graphs.requests
        return total_size([*self.buffers(graphs)]) + unread * self.context * 4


@dataclass(frozen=True)
class Footprint:
    """In bytes, beyond what plain serving takes."""

    # Tensors that are allocated before the graphs are captured.
    buffers: int
    # An estimate of what capturing adds: the graphs, their outputs and their activations.
    graphs: int

    @property
    def total(self) -> int:
        return self.buffers + self.graphs


@dataclass(frozen=True)
class Speculation:
    target: Serving
    # None for the target's own MTP head, and where only copies are drafted.
    drafter: ModelSpec | None
    drafter_backends: frozenset[str]
    # SGLang's --speculative-algorithm.
    algorithm: str
    # The depths with graphs of their own, apart from the wide ones.
    depths: Sequence[int]
    topk: int
    # The tokens that the target verifies for a request, at the deepest.
    width: int
    # Whether a batch above some size can go undrafted. If not, the request limit must bound it.
    switches: bool
    # A batch that is drafted whatever the budget.
    least_batch: int = 0
    # Whether drafts are copied, which takes a table of each drafted request's tokens.
    copies: bool = False
    # The depths that only copies fill, in order. They have no draft steps, and small batches.
    wide_depths: Sequence[int] = ()

    @property
    def is_eagle3(self) -> bool:
        return self.algorithm == "EAGLE3"

    @property
    def has_drafter(self) -> bool:
        return self.algorithm != COPY_ALGORITHM

    @property
    def widest_round(self) -> int:
        """The most tokens that the target verifies for a request."""
        return self.wide_depths[-1] + 1 if self.wide_depths else self.width

    @property
    def _state_bytes(self) -> int:
        """What the target hands to the drafter for a token."""
        return self.target.model.hidden * 2 * (_EAGLE3_STATES if self.is_eagle3 else 1)

    @property
    def _prefill_input_bytes(self) -> int:
        """What the drafter's prefill graphs take for a token. One with MLA has none."""
        if (self.drafter or self.target.model).latent_size:
            return 0
        if not self.is_eagle3:
            return self._state_bytes
        # Beside the states, an embedding, whose buffer a multimodal target already has.
        return self._state_bytes + self.target.model.hidden * 2 * (not self.target.model.multimodal)

    @property
    def _writes_only_kv(self) -> bool:
        """Whether the drafter does without attention in an undrafted round."""
        if self.drafter is not None:
            return self.is_eagle3 and self.drafter.layers == 1
        return self.target.model.architecture in SWITCHING_BACKENDS

    def _width(self, depth: int) -> int:
        return self.width if depth == max(self.depths) else depth + 1

    def _verify(self, depth: int, sizes: Sequence[int]) -> Graphs:
        return self.target.graphs(Pass.VERIFY, sizes, self._width(depth), depth)

    def _target_graphs(self, batch: int) -> list[Graphs]:
        sizes = up_to(self.target.graph_sizes, self.target.request_limit)
        return [
            self._verify(depth, sizes_serving(sizes, self._batch_at(depth, batch)))
            if depth
            else self.target.graphs(Pass.DECODE, sizes)
            for depth in (*self.depths, *self.wide_depths)
        ]

    def _batch_at(self, depth: int, batch: int) -> int:
        return min(batch, widest_batch(depth)) if depth in self.wide_depths else batch

    def _drafter_buffers(self, targets: Sequence[Graphs]) -> Iterator[Buffer]:
        model = self.drafter or self.target.model
        for graphs in targets:
            drafts = [replace(graphs, model=model, pass_=Pass.DRAFT_EXTEND)]
            yield Buffer(graphs.tokens * self._state_bytes, f"{graphs.tokens} states")
            if not graphs.depth and self._writes_only_kv:
                drafts = [replace(drafts[0], sizes=())]
            elif graphs.depth > 1 and graphs.depth not in self.wide_depths:
                drafts.append(replace(drafts[0], pass_=Pass.DRAFT, width=self.topk))
            for backend, each in itertools.product(self.drafter_backends, drafts):
                yield from attention_buffers(backend, each)
        if model.draft_vocabulary != self.target.model.vocabulary:
            yield Buffer(max(graphs.tokens for graphs in targets) * model.draft_vocabulary * 4)
        yield Buffer(self.target.prefill_graph_tokens * self._prefill_input_bytes)

    def _buffers(self, targets: Sequence[Graphs]) -> int:
        buffers = [buffer for graphs in targets for buffer in self.target.buffers(graphs)]
        if self.has_drafter:
            buffers += self._drafter_buffers(targets)
        return total_size(buffers)

    def _graphs(self, targets: Sequence[Graphs], plain: Sequence[int]) -> int:
        """`plain` has the batch sizes that the same server would capture with speculation off."""
        model, backends = self.target.model, self.target.backends
        layers = (sum(len(graphs.sizes) for graphs in targets) - len(plain)) * model.layers
        outputs = 0
        if self.has_drafter:
            backends |= self.drafter_backends
            for graphs in targets:
                # For each of the target's graphs, the drafter has one or two of a layer or a few.
                is_wide = graphs.depth in self.wide_depths
                layers += len(graphs.sizes) * (1 if is_wide else max(self.depths))
                # A graph keeps its output: the target's states and the drafter's, for each row.
                outputs += sum(graphs.sizes) * graphs.width * (self._state_bytes + model.hidden * 2)
        # The graphs share their activations, of which the logits and a sparse index's scores grow.
        wider = max(graphs.tokens for graphs in targets) - max(plain, default=0)
        row = 4 * model.vocabulary + 4 * self.target.context * (model.attention == "sparse")
        activations = max(wider, 0) * row
        if model.latent_size and "triton" in backends:
            activations += _VERIFY_WORKSPACE
        return max(layers, 0) * _GRAPH_BYTES_PER_LAYER + outputs + activations

    def _eager_round(self, graphs: Graphs, batch: int) -> int:
        """A round beyond the graphs allocates buffers of the same kind as it runs."""
        requests = self._batch_at(graphs.depth, batch)
        if not graphs.depth or requests <= graphs.requests:
            return 0
        whole, fixed = (self._buffers([replace(graphs, sizes=each)]) for each in ([requests], []))
        return whole - fixed

    def footprint(self, batch: int) -> Footprint:
        """With at most `batch` requests in a drafted round."""
        target = self.target
        if not self.switches:
            target = replace(target, request_limit=batch)
        targets = replace(self, target=target)._target_graphs(batch)
        buffers = max(self._buffers(targets) - target.plain_buffers, 0)
        graphs = self._graphs(targets, target.plain_sizes)
        graphs += max(self._eager_round(each, batch) for each in targets)
        if self.copies:
            buffers += batch * target.context * 4
            # The lookup has a graph of two kernels for each power of two.
            graphs += (batch.bit_length() + 1) * _GRAPH_BYTES_PER_LAYER
        return Footprint(buffers, graphs)

    def within(self, budget: int) -> "Speculation":
        """Without those of the widest depths that would leave `budget` no room for one request."""
        if not self.wide_depths or self.footprint(1).total <= budget * (1 - BUDGET_MARGIN):
            return self
        return replace(self, wide_depths=self.wide_depths[:-1]).within(budget)

    def largest_batch(self, budget: int) -> int:
        """The most requests that `budget` bytes can draft for: the request limit, if all. Or 0."""
        limit = self.target.request_limit
        sizes = up_to(self.target.graph_sizes, limit)
        batches = [*sizes, *range(max(sizes, default=0) + 1, limit + 1)]
        room = budget * (1 - BUDGET_MARGIN)
        fitting = bisect.bisect(batches, room, key=lambda batch: self.footprint(batch).total)
        return max(batches[fitting - 1] if fitting else 0, min(self.least_batch, limit))
