"""What the probe found out about a server, as plain records for the judge."""

from dataclasses import dataclass, field
from typing import Any

from sgl_eagle.client.http import RequestError
from sgl_eagle.client.metrics import SpeculationState
from sgl_eagle.client.models import ModelCard
from sgl_eagle.client.replies import DraftCounts, Reply
from sgl_eagle.common.errors import UsageError

ENGINES = ("sglang", "vllm", "llamacpp")  # as each names itself in /v1/models


@dataclass(frozen=True)
class ServedModel:
    """A model on a server. `engine` is one of ENGINES, or None for any other."""

    model: str
    engine: str | None = None
    context: int | None = None


@dataclass(frozen=True)
class Exchange:
    """One prompt's streamed reply, and its non-streamed one unless that ran out of time."""

    prompt: str
    streamed: Reply
    whole: Reply | None


@dataclass(frozen=True)
class Attempt:
    """One request that uses a feature, and its reply or its error."""

    feature: str
    is_streamed: bool
    reply: Reply = field(default_factory=Reply)
    calls: list[tuple[str, Any]] = field(default_factory=list)  # each one's name and arguments
    error: RequestError | None = None


@dataclass(frozen=True)
class Evidence:
    url: str
    served: ServedModel
    exchanges: list[Exchange]
    max_tokens: int
    unhealthy: str | None = None  # what /health said, if it reported a fault
    rendered: str | None = None  # the first prompt in its chat template, if the server tells
    parser: str | None = None  # the reasoning parser in use, if the server tells
    drafts: DraftCounts = field(default_factory=DraftCounts)
    speculation: SpeculationState = field(default_factory=SpeculationState)
    tool_parser: str | None = None
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def token_limit(self) -> str:
        """What to raise for longer replies."""
        context = self.served.context
        at_most = context is not None and self.max_tokens >= context // 2
        return "the context length of the server" if at_most else "--max-tokens"

    @property
    def replies(self) -> list[Reply]:
        return [r for each in self.exchanges for r in (each.streamed, each.whole) if r is not None]


def choose_model(cards: dict[str, ModelCard], wanted: str | None) -> ServedModel:
    """The model that was asked for, or else the server's only base model."""
    names = ", ".join(cards)
    if wanted is None:
        # A LoRA adapter shares its base model's template and parser, so it needs no check.
        bases = [name for name, card in cards.items() if not card.is_adapter] or list(cards)
        if len(bases) > 1:
            raise UsageError(f"the server has several models. Pick one with --model: {names}")
        wanted = bases[0]
    elif wanted not in cards:
        raise UsageError(f"the server has no model {wanted}. Pick one with --model: {names}")
    card = cards[wanted]
    return ServedModel(wanted, card.owner if card.owner in ENGINES else None, card.context_length)
