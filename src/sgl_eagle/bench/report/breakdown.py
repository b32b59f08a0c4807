"""The prefix hit rate, and acceptance by context length and by source of drafts. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_eagle.bench.sweep.results import Cell

_FIRST_BUCKET = 256


@dataclass(frozen=True)
class ContextBucket:
    """The requests whose prompts have from `least` tokens to `most`."""

    least: int
    most: int
    requests: int
    accept_length: float


@dataclass(frozen=True)
class SourceFigures:
    source: str
    # Of all rounds, drafted or not.
    share_of_rounds: float
    # These are over the source's own rounds, and None if it had none.
    drafts_per_round: float | None
    acceptance_rate: float | None
    accept_length: float | None


def quotient(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def prefix_hit_rate(cells: Sequence[Cell]) -> float | None:
    """Cached over all prompt tokens. None unless some reply told: servers may leave out a 0."""
    told = [tokens for cell in cells for tokens in cell.cached_tokens if tokens is not None]
    return quotient(sum(told), sum(cell.prompt_tokens for cell in cells)) if told else None


def by_context(cells: Sequence[Cell]) -> list[ContextBucket]:
    """Accept length in buckets that double. Empty unless some reply told its rounds."""
    if not any(rounds for cell in cells for rounds in cell.rounds):
        return []
    buckets = defaultdict(list)
    for cell in cells:
        for length, tokens, rounds in zip(
            cell.prompt_lengths, cell.tokens, cell.rounds, strict=False
        ):
            if tokens > 1:
                # llama.cpp says nothing of a reply that it never drafted for.
                end = max(_FIRST_BUCKET, 1 << length.bit_length())
                buckets[end].append((tokens - 1, rounds or tokens - 1))
    return [
        ContextBucket(
            least=end // 2 if end > _FIRST_BUCKET else 0,
            most=end - 1,
            requests=len(own),
            accept_length=sum(tokens for tokens, _ in own) / sum(rounds for _, rounds in own),
        )
        for end, own in sorted(buckets.items())
    ]


def by_source(cells: Sequence[Cell]) -> list[SourceFigures]:
    drafts = [cell.drafts for cell in cells if cell.drafts]
    figures = []
    for source in dict.fromkeys(source for each in drafts for source in each.by_source):
        own = [each.by_source[source] for each in drafts if source in each.by_source]
        rounds = sum(each.rounds for each in own)
        proposed, accepted = sum(e.proposed for e in own), sum(e.accepted for e in own)
        figures.append(
            SourceFigures(
                source,
                share_of_rounds=quotient(rounds, sum(each.rounds for each in drafts)) or 0.0,
                drafts_per_round=quotient(proposed, rounds),
                acceptance_rate=quotient(accepted, proposed),
                accept_length=quotient(rounds + accepted, rounds),
            )
        )
    return figures
