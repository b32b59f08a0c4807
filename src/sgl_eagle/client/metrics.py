"""A server's running totals of speculation, as a Counter. A total that it lacks has no key.

("proposed", i), ("accepted", i)    rounds that drafted, and accepted, draft position i from 0
("source", name, total)             "rounds", "proposed" and "accepted" of one source of drafts
"switches"                          changes of draft depth
"drafted_rounds"                    rounds that drafted anything
"draft_tokens", "accepted_tokens"   draft tokens proposed and accepted, over all positions
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from sgl_eagle.client.replies import DraftCounts

# vLLM and llama.cpp use the same names, after the prefixes "vllm:" and "llamacpp:".
_TOTALS = {
    "spec_decode_num_drafts_total": "drafted_rounds",
    "spec_decode_num_draft_tokens_total": "draft_tokens",
    "spec_decode_num_accepted_tokens_total": "accepted_tokens",
}
_BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"


@dataclass(frozen=True)
class SpeculationState:
    """What sgl-eagle says of its own speculation. Other servers and older releases say less."""

    drafter_looks_wrong: bool = False
    # The drafter's own since the start, which accepted copies cannot hide.
    first_drafts: int = 0
    accepted_first_drafts: int = 0
    # For the load of the last decode round.
    estimated_speedup: float | None = None
    depth_reason: str | None = None


def read_speculation(server_info: dict[str, Any]) -> SpeculationState:
    """Counts are summed over data-parallel ranks, and the estimate is the lowest of theirs."""
    ranks = [each for s in server_info["internal_states"] if (each := s.get("speculation"))]
    counts = [rank["first_drafts"] for rank in ranks if "first_drafts" in rank]
    estimates = [
        (float(rank["estimated_speedup"]), rank.get("depth_reason"))
        for rank in ranks
        if rank.get("estimated_speedup") is not None
    ]
    reason = next(filter(None, (rank.get("depth_reason") for rank in ranks)), None)
    return SpeculationState(
        any(rank.get("drafter_looks_wrong") for rank in ranks),
        sum(int(each["proposed"]) for each in counts),
        sum(int(each["accepted"]) for each in counts),
        *min(estimates, key=lambda each: each[0], default=(None, reason)),
    )


def sglang_counters(server_info: dict[str, Any]) -> Counter:
    """From sgl-eagle's /server_info, summed over data-parallel ranks. Stock SGLang has none."""
    totals: Counter = Counter()
    for state in server_info.get("internal_states", []):
        if figures := state.get("speculation"):
            totals["switches"] += figures["switches"]
            for name in ("proposed", "accepted"):
                for position, count in enumerate(figures[f"{name}_by_position"]):
                    totals[name, position] += count
            for source, counts in (figures.get("by_source") or {}).items():
                for name in ("rounds", "proposed", "accepted"):
                    totals["source", source, name] += counts[name]
    return totals


def prometheus_counters(metrics: str) -> Counter:
    """From the /metrics of vLLM or llama.cpp, summed over engines. Neither counts plain steps."""
    totals: Counter = Counter()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            name = sample.name.partition(":")[2]
            if name in _TOTALS:
                totals[_TOTALS[name]] += int(sample.value)
            elif name == _BY_POSITION and "position" in sample.labels:
                totals["accepted", int(sample.labels["position"])] += int(sample.value)
    return totals


def read_metrics(metrics: str) -> DraftCounts:
    """The totals in /metrics. Each round gives one token more than it accepts."""
    totals = prometheus_counters(metrics)
    rounds, accepted = totals["drafted_rounds"], totals["accepted_tokens"]
    return DraftCounts(rounds, rounds + accepted, totals["draft_tokens"], accepted)
