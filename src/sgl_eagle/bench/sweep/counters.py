"""A cell's acceptance, from the server's running totals and from what each reply says. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from sgl_eagle.bench.sweep.results import CellDrafts


def sglang_counters(server_info: dict[str, Any]) -> Counter:
    """Summed over data-parallel ranks. Stock SGLang has none."""
    totals: Counter = Counter()
    for state in server_info.get("internal_states", []):
        if figures := state.get("speculation"):
            totals["switches"] += figures["switches"]
            for name in ("proposed", "accepted"):
                for position, count in enumerate(figures[f"{name}_by_position"]):
                    totals[name, position] += count
    return totals


def prometheus_counters(metrics: str) -> Counter:
    """Summed over engines. vLLM and llama.cpp count only drafted rounds, and not their depth."""
    totals: Counter = Counter()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            name = sample.name.partition(":")[2]
            if name == "spec_decode_num_drafts_total":
                totals["drafted_rounds"] += int(sample.value)
            elif name == "spec_decode_num_accepted_tokens_per_pos_total":
                totals["accepted", int(sample.labels["position"])] += int(sample.value)
    return totals


def cell_drafts(
    before: Counter,
    after: Counter,
    histograms: Sequence[Sequence[int]],
    decoded_tokens: int,
    fixed_depth: int | None,
) -> CellDrafts | None:
    """Item n of a request's histogram counts its rounds that accepted n drafts."""

    def by_position(name: str) -> list[int]:
        keys = sorted(key for key in after if key[0] == name)
        return [after[key] - before[key] for key in keys]

    rounds = sum(map(sum, histograms))
    proposed, accepted, switches = by_position("proposed"), by_position("accepted"), None
    if "switches" in after:
        switches = after["switches"] - before["switches"]
    elif after["drafted_rounds"]:  # llama.cpp has the counter even if it never drafts.
        drafted = after["drafted_rounds"] - before["drafted_rounds"]
        # A round gives one token more than it accepts, unless the reply ends inside it.
        rounds = max(drafted, decoded_tokens - sum(accepted))
        proposed = [drafted] * len(accepted)
    elif fixed_depth:
        proposed = [rounds] * fixed_depth
        accepted = [sum(sum(each[n + 1 :]) for each in histograms) for n in range(fixed_depth)]
    if not rounds:
        return None
    return CellDrafts(
        rounds=rounds,
        proposed_by_position=proposed,
        accepted_by_position=accepted,
        switches=switches,
    )
