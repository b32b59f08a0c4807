"""What a server said, read from its wire formats into plain records."""

from dataclasses import dataclass, field
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from sgl_eagle.common.errors import UsageError

REASONING_FIELDS = ("reasoning", "reasoning_content")  # vLLM's name and SGLang's
ENGINES = ("sglang", "vllm", "llamacpp")  # as each names itself in /v1/models
OUT_OF_TIME = "time"  # The finish reason of a stream that we stopped reading.


@dataclass(frozen=True)
class Served:
    """A model on a server. `engine` is one of ENGINES, or None for any other."""

    model: str
    engine: str | None = None
    context: int | None = None


@dataclass(frozen=True)
class DraftCounts:
    """Verify rounds, the tokens that they gave, and their draft tokens."""

    rounds: int = 0
    tokens: int = 0
    proposed: int = 0
    accepted: int = 0

    def plus(self, other: "DraftCounts", sign: int = 1) -> "DraftCounts":
        return DraftCounts(
            **{name: n + sign * getattr(other, name) for name, n in vars(self).items()}
        )


@dataclass(frozen=True)
class Reply:
    content: str = ""
    thoughts: dict[str, str] = field(default_factory=dict)  # by field; none is empty
    finish: str = "stop"
    token_ids: tuple[int, ...] = ()  # where the server gives them
    drafts: DraftCounts = DraftCounts()

    @property
    def reasoning(self) -> str:
        return next(iter(self.thoughts.values()), "")

    @property
    def finished(self) -> bool:
        return self.finish == "stop"

    @property
    def blank(self) -> bool:
        return not (self.content.strip() or self.thoughts)


@dataclass(frozen=True)
class Exchange:
    """One prompt, asked twice. `whole` is None if it did not come in time."""

    prompt: str
    streamed: Reply
    whole: Reply | None


@dataclass(frozen=True)
class Evidence:
    url: str
    served: Served
    exchanges: list[Exchange]
    max_tokens: int
    unhealthy: str | None = None  # what /health said, if it reported a fault
    rendered: str | None = None  # the first prompt in its chat template, where the server tells
    parser: str | None = None  # the reasoning parser in use, where the server tells
    drafts: DraftCounts = DraftCounts()

    @property
    def replies(self) -> list[Reply]:
        return [r for each in self.exchanges for r in (each.streamed, each.whole) if r is not None]


def read_served(listing: Any, wanted: str | None) -> Served:
    """The model to check, from the body of /v1/models."""
    cards = {_text(card["id"]): card for card in listing["data"]}
    if not cards:
        raise ValueError("it lists no model")
    names = ", ".join(cards)
    if wanted is None:
        # A LoRA adapter names its base model as its parent, and shares its template and parser.
        bases = [name for name, card in cards.items() if not card.get("parent")] or list(cards)
        if len(bases) > 1:
            raise UsageError(f"the server has several models. Pick one with --model: {names}")
        wanted = bases[0]
    elif wanted not in cards:
        raise UsageError(f"the server has no model {wanted}. Pick one with --model: {names}")
    card = cards[wanted]
    owner, context = card.get("owned_by"), card.get("max_model_len")
    if owner == "llamacpp":
        context = (card.get("meta") or {}).get("n_ctx")
    return Served(wanted, owner if owner in ENGINES else None, int(context or 0) or None)


def read_whole(body: Any) -> Reply:
    return _read([body], [body["choices"][0]], "message", "stop")


def read_stream(events: list[Any], complete: bool = True) -> Reply:
    choices = [choice for event in events for choice in event.get("choices") or []]
    return _read(events, choices, "delta", "stop" if complete else OUT_OF_TIME)


def _text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"{value!r:.60} is not text")
    return value or ""


def _read(bodies: list[Any], choices: list[Any], key: str, finish: str) -> Reply:
    def joined(name: str) -> str:
        return "".join(_text(choice[key].get(name)) for choice in choices)

    ids = [token for choice in choices for token in choice.get("token_ids") or []]  # vLLM
    drafts = DraftCounts()
    for body in bodies:
        extension = body.get("sglext") or {}
        ids += (extension.get("output_ids") or [[]])[0]
        if (spec := extension.get("spec_tokens_details")) and body.get("usage"):
            drafts = DraftCounts(
                rounds=int(spec["spec_verify_ct"]),
                tokens=int(body["usage"]["completion_tokens"]) - 1,  # The prefill gave the first.
                proposed=int(spec["spec_num_proposed_drafts"]),
                accepted=int(spec["spec_num_correct_drafts"]),
            )
    for choice in choices:
        finish = _text(choice.get("finish_reason")) or finish
    thoughts = {name: text for name in REASONING_FIELDS if (text := joined(name)).strip()}
    return Reply(joined("content"), thoughts, finish, tuple(ids), drafts)


def read_metrics(metrics: str, engine: str) -> DraftCounts:
    """The counters of vLLM or llama.cpp since its start, summed over its engines."""
    samples = [s for family in text_string_to_metric_families(metrics) for s in family.samples]
    rounds, proposed, accepted = (
        int(sum(s.value for s in samples if s.name == f"{engine}:spec_decode_num_{name}_total"))
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    return DraftCounts(rounds, rounds + accepted, proposed, accepted)
