"""The settings that SGLang will arrive at on a GPU, as far as its use of memory depends on them.

They follow `arg_groups/memory_hook.py` and `model_override_base.py`. A test starts SGLang on the
meta device and compares.
"""

import contextlib
import re
from dataclasses import dataclass

from sgl_eagle.common.draft_shape import draft_shape
from sgl_eagle.launch.hardware import Gpu
from sgl_eagle.launch.options import Options, SglangFlags
from sgl_eagle.launch.plan import can_switch_depth, tunes_depth, wanted_wide_depths
from sgl_eagle.memory.attention import MIB
from sgl_eagle.memory.model_specs import ModelSpec
from sgl_eagle.memory.plan import Pools
from sgl_eagle.memory.speculation import (
    GIB,
    STOCK_REQUESTS,
    Serving,
    Speculation,
    default_graph_sizes,
    default_request_limit,
)

_SUFFIXES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_PAGED_BACKENDS = {"trtllm_mla", "trtllm_mha", "cutedsl_mla", "flashmla", "dsa", "nsa"}
# What SGLang leaves of its fraction to a model with a vision encoder of the usual 400 million.
_VISION_SHARE = 0.91
# The depths in the table of SGLang's own --speculative-adaptive.
_ADAPTIVE_DEPTHS = (0, 1, 3, 5, 7)


def _cache_bytes(name: str) -> float:
    return 0.5625 if "fp4" in name else 1 if "8" in name else 2


@dataclass(frozen=True)
class Defaults:
    options: Options
    # The user's, after those that the launch adds.
    flags: SglangFlags
    gpu: Gpu
    model: ModelSpec
    tp_size: int

    def number(self, flag: str) -> float | None:
        """A value that is no number counts as absent, as SGLang's parser will name it."""
        text, suffix = re.findall(r"(.*?)([kMG]?|[KMG]i)$", self.flags.get(flag) or "")[0]
        with contextlib.suppress(ValueError):
            if 0 < (value := float(text) * _SUFFIXES[suffix]) < 2**63:
                return value
        return None

    def count(self, flag: str) -> int | None:
        return int(self.number(flag) or 0) or None

    @property
    def _attention_dp(self) -> int:
        return min(self.count("--attn-dp-size") or 1, self.tp_size)

    @property
    def _prefill_tokens(self) -> int:
        memory = self.gpu.memory / GIB
        default = 2048 if memory < 20 else 4096 if memory < 60 else 8192 if memory < 160 else 16384
        return self.count("--chunked-prefill-size") or default

    @property
    def _request_limit(self) -> int | None:
        given = self.count("--max-running-requests")
        return given and max(given // self._attention_dp, 1)

    def _captures(self, phase: str) -> bool:
        disabled = self.flags.get(f"--cuda-graph-backend-{phase}") == "disabled"
        return not disabled and f"--disable-{phase}-cuda-graph" not in self.flags

    @property
    def _largest_graph(self) -> int:
        memory, few = self.gpu.memory / GIB, self.tp_size < 4
        default = 512 if memory >= 160 or not few else 256
        if memory < 60:
            default = 8 if memory < 20 else 128 if few else 160
        largest = self.count("--cuda-graph-max-bs-decode") or self._request_limit or default
        return largest if self._captures("decode") else 0

    @property
    def _prefill_graph_tokens(self) -> int:
        chunk = self._prefill_tokens // self._attention_dp
        default = min(chunk, 8192) if self.model.latent_size else chunk
        largest = self.count("--cuda-graph-max-bs-prefill") or default
        return largest if self._captures("prefill") else 0

    @property
    def _backends(self) -> frozenset[str]:
        generation, tree = self.gpu.sm // 10, (self.options.topk or 1) > 1
        by_generation = {
            "sparse": {generation: "dsa"},
            "mla": {9: "fa3", 10: "trtllm_mla"},
            "dense": {} if tree else {9: "fa3", 10: "trtllm_mha"},
        }[self.model.attention]
        other = "triton" if self.model.latent_size else "flashinfer"
        both = self.flags.get("--attention-backend") or by_generation.get(generation, other)
        named = (self.flags.get(f"--{phase}-attention-backend") for phase in ("prefill", "decode"))
        return frozenset(backend or both for backend in named)

    @property
    def _fraction(self) -> float:
        reserved = 512 + 1.5 * max(self._prefill_tokens, 2048)
        reserved += 128 * self.tp_size * self.options.pp_size + 2 * self._largest_graph
        if self._attention_dp > 1:
            padding = 4.5 if self._largest_graph > 300 else 3
            reserved += self._largest_graph * self._attention_dp * padding
        if tokens := self._prefill_graph_tokens:
            # There are 50 sizes up to 4,096 tokens, and one for each 512 more.
            reserved += 1536 if self.model.latent_size else 8 * (42 + tokens // 512)
        if self.gpu.memory > 60 * GIB:
            reserved = max(reserved, 10240)
        vision = self.model.multimodal and "--language-only" not in self.flags
        default = (1 - reserved * MIB / self.gpu.memory) * (_VISION_SHARE if vision else 1)
        return self.number("--mem-fraction-static") or default

    def pools(self) -> Pools:
        cache = self.flags.get("--kv-cache-dtype") or "auto"
        sparse_fp8 = self.model.attention == "sparse" and self.gpu.sm >= 100
        if cache == "auto" and (self.model.fp8_cache or sparse_fp8):
            cache = "fp8_e4m3"
        return Pools(
            memory=self.gpu.memory,
            fraction=self._fraction,
            tp_size=self.tp_size,
            pp_size=max(self.options.pp_size, 1),
            cache_bytes=_cache_bytes(cache),
            drafter_cache_bytes=_cache_bytes(
                self.flags.get("--speculative-draft-kv-cache-dtype") or cache
            ),
            max_tokens=self.count("--max-total-tokens"),
            request_limit_given=self._request_limit is not None,
        )

    def serving(self, speculates: bool) -> Serving:
        backends, largest = self._backends, self._largest_graph
        context = self.count("--context-length") or self.model.context or 2048
        default_limit = default_request_limit(self.count("--max-total-tokens"), context)
        return Serving(
            self.model,
            backends,
            ranks=self.tp_size // self._attention_dp,
            context=context,
            page_size=self.count("--page-size") or (64 if backends & _PAGED_BACKENDS else 1),
            request_limit=self._request_limit or default_limit,
            graph_sizes=default_graph_sizes(largest, speculates) if largest else (),
            prefill_graph_tokens=self._prefill_graph_tokens,
            trtllm_sparse=self.model.attention == "sparse" and self.gpu.sm // 10 == 10,
        )

    def speculation(self, algorithm: str, drafter: ModelSpec | None, copies: bool) -> Speculation:
        options, serving = self.options, self.serving(speculates=True)
        depth, topk, width = draft_shape(options.depth, options.topk, options.width)
        depth, topk = max(depth, 1), max(topk, 1)
        depths: tuple[int, ...] = (depth,)
        switches = can_switch_depth(options, algorithm, self.model.architecture)
        if "--speculative-adaptive" in self.flags:
            depths, width = _ADAPTIVE_DEPTHS, _ADAPTIVE_DEPTHS[-1] + 1
        elif tunes_depth(options, algorithm, self.model.architecture):
            depths = tuple(range(depth + 1))
        elif switches:
            depths = 0, depth
        own_backend = self.flags.get("--speculative-draft-attention-backend")
        is_baseline = options.worker == "stock" and options.speculation_memory is None
        return Speculation(
            serving,
            drafter,
            frozenset([own_backend]) if own_backend else serving.backends,
            algorithm=algorithm,
            depths=depths,
            topk=topk,
            width=width if topk > 1 else max(depths) + 1,
            switches=switches,
            least_batch=STOCK_REQUESTS // self._attention_dp * is_baseline,
            copies=copies,
            wide_depths=wanted_wide_depths(options, algorithm, self.model) if copies else (),
        )
