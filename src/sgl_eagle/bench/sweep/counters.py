"""A cell's acceptance, from the server's running totals and from what each reply says. Pure."""

from collections import Counter
from collections.abc import Sequence

from sgl_eagle.bench.sweep.results import CellDrafts, SourceDrafts


def cell_drafts(
    before: Counter,
    after: Counter,
    histograms: Sequence[Sequence[int]],
    decoded_tokens: int,
    fixed_depth: int | None,
) -> CellDrafts | None:
    """`before` and `after` are the counters of `client.metrics` around the cell.

    Item n of a request's histogram counts its rounds that accepted n drafts.
    """

    def by_position(name: str) -> list[int]:
        keys = sorted(key for key in after if key[0] == name)
        return [after[key] - before[key] for key in keys]

    def of_source(source: str) -> SourceDrafts:
        keys = {name: ("source", source, name) for name in SourceDrafts.model_fields}
        return SourceDrafts(**{name: after[key] - before[key] for name, key in keys.items()})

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
        by_source={key[1]: of_source(key[1]) for key in after if key[0] == "source"},
    )
