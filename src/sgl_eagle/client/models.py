"""The models that a server lists at /v1/models."""

from dataclasses import dataclass
from typing import Any

from sgl_eagle.client.replies import text_field

MODELS = "/v1/models"


@dataclass(frozen=True)
class ModelCard:
    fields: dict[str, Any]

    @property
    def owner(self) -> Any:
        """SGLang, vLLM and llama.cpp put "sglang", "vllm" and "llamacpp" here."""
        return self.fields.get("owned_by")

    @property
    def is_adapter(self) -> bool:
        """A LoRA adapter names its base model as its parent."""
        return bool(self.fields.get("parent"))

    @property
    def context_length(self) -> int | None:
        length = self.fields.get("max_model_len")
        if self.owner == "llamacpp":
            length = (self.fields.get("meta") or {}).get("n_ctx")
        return int(length or 0) or None


def read_models(listing: Any) -> dict[str, ModelCard]:
    """The cards by model name, in the server's order. There is at least one."""
    cards = {text_field(card["id"]): ModelCard(card) for card in listing["data"]}
    if not cards:
        raise ValueError("it lists no model")
    return cards
