"""A whole drafter in memory: a new one for a target, or a checkpoint of any layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgl_eagle.checkpoint.check import check_drafter
from sgl_eagle.checkpoint.findings import DrafterReport
from sgl_eagle.checkpoint.layouts import MLA, architecture
from sgl_eagle.checkpoint.structure import EMBEDDING, canonical_names
from sgl_eagle.checkpoint.vocabulary import HEAD
from sgl_eagle.checkpoint.weights import Stored, read_weights
from sgl_eagle.checkpoint.writer import (
    TARGET_EMBEDDING,
    TARGET_NORM,
    VERSION,
    drafter_config,
    target_tensor,
    write_checkpoint,
)
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.models import read_config
from sgl_eagle.train.data.batches import Batch
from sgl_eagle.train.data.draft_mask import DraftMask
from sgl_eagle.train.model.network import Drafter
from sgl_eagle.train.model.rope import unsupported_rotation

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_WINDOW_FLAG = "--speculative-draft-window-size="
# What described the parent's files, and not its network.
_STALE = ("tensor_names", "training", "head_sha256", "feed_back_normed")


def arithmetic(device: torch.device) -> torch.dtype:
    """bfloat16 where it is native. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def _stored_head(head: Tensor, token_ids: Tensor) -> dict[str, Tensor]:
    return {HEAD: head, "d2t": token_ids - torch.arange(len(token_ids))}


@dataclass
class DraftModel:
    network: Drafter
    embedding: Tensor
    head: Tensor  # in the type that products are computed in
    token_ids: Tensor  # the target's token for each row of the head
    untrained: dict[str, Tensor]  # what its checkpoint holds beside the network

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        self.network.to(device)
        self.embedding, self.token_ids = self.embedding.to(device), self.token_ids.to(device)
        self.head = self.head.to(device, dtype)

    def precision(self) -> torch.autocast:
        narrow = self.head.dtype == torch.bfloat16
        return torch.autocast(self.head.device.type, torch.bfloat16, enabled=narrow)

    def unroll(self, batch: Batch, drafts: DraftMask, steps: int) -> Iterator[Tensor]:
        """The head's input at each step, [drafts, hidden]."""
        embeddings = self.embedding[batch.tokens]
        for output in self.network.unroll(batch.layers[None], embeddings[None], steps, drafts):
            yield output[0].to(self.head.dtype)

    def cut_head(self, target_head: Tensor, token_ids: Tensor) -> None:
        """From now on it proposes these tokens, by the target's own rows for them."""
        self.head, self.token_ids = target_head[token_ids], token_ids
        self.untrained |= _stored_head(self.head, token_ids)
        self.network.config["draft_vocab_size"] = len(token_ids)

    def beyond_stock(self) -> list[str]:
        """The settings that only the patched SGLang applies."""
        config = self.network.config
        keys = ("norm_before_residual", "qk_norm", "embed_requires_grad")
        headless = [] if config.get("norm_before_head", True) else ["no norm before its head"]
        return [key for key in keys if config.get(key)] + headless

    def write(self, folder: Path, record: dict[str, Any]) -> None:
        """In SpecForge's layout, where `norm_output` says whether the head has a norm."""
        config = {k: v for k, v in self.network.config.items() if k not in _STALE}
        if config.pop("norm_output", False):
            config |= {"norm_output": True, "feed_back_normed": True}
        elif not config.get("norm_before_head", True):
            config["norm_output"] = False
        config |= {"sgl_eagle_version": VERSION, "training": record}
        trained = {k: v.to("cpu", torch.bfloat16) for k, v in self.network.state_dict().items()}
        write_checkpoint(folder, config, trained | self.untrained)


def new_drafter(
    target: Path, layers: list[int], token_ids: Tensor, width: int | None
) -> DraftModel:
    config = drafter_config(read_config(target), layers, len(token_ids))
    config["intermediate_size"] = width or config["intermediate_size"]
    network = Drafter(config)
    network.norm.load_state_dict({"weight": target_tensor(target, TARGET_NORM)})
    head = target_tensor(target, HEAD)[token_ids]
    untrained = _stored_head(head, token_ids)
    return DraftModel(network, target_tensor(target, TARGET_EMBEDDING), head, token_ids, untrained)


def _beyond_training(report: DrafterReport, stored: dict[str, Stored]) -> str | None:
    config = report.config
    if architecture(config) == MLA:
        return "MLA attention"
    if config["num_hidden_layers"] > 1:
        return f"{config['num_hidden_layers']} layers"
    matrices = [tensor for name, tensor in stored.items() if "_proj." in name]
    if config.get("quantization_config") or not all(t.is_plain_float for t in matrices):
        return "quantised weights"
    if config["model_type"] not in ("llama", "qwen2", "qwen3"):
        return f"a layer of type {config['model_type']}"
    return unsupported_rotation(config)


def _tensor(stored: Stored) -> Tensor:
    data = torch.from_numpy(stored.data.copy())
    return data.view(_FLOATS[stored.dtype]).view(stored.shape)


def load_drafter(folder: Path, target: Path, convention: str | None = None) -> DraftModel:
    """A checkpoint, as `serve` would run it. It keeps its own head, vocabulary and embedding."""
    target_config = read_config(target)
    report = check_drafter(folder, target_config, convention)
    if report.verdict != "good":
        reasons = "".join(f"\n  - {finding}" for finding in report.faults or report.findings)
        raise SglEagleError(f"the drafter {report.folder} cannot be used:{reasons}")
    config, stored = report.config, read_weights(report.folder)
    if feature := _beyond_training(report, stored):
        raise SglEagleError(
            f"the drafter {report.folder} has {feature}. It can be served, but `train` and `eval` "
            "run only one unquantised Llama or Qwen3 layer. Train a new drafter, or measure this "
            "one with `sgl-eagle bench sweep`."
        )
    stored = {new: stored[old] for old, new in canonical_names(stored).items()}
    # SGLang's window does not count the token itself.
    windows = [int(f.removeprefix(_WINDOW_FLAG)) + 1 for f in report.flags if _WINDOW_FLAG in f]
    network = Drafter(config, min(windows, default=None))
    names = canonical_names(network.state_dict())
    network.load_state_dict({ours: _tensor(stored[theirs]) for ours, theirs in names.items()})

    untrained = {HEAD: _tensor(stored[HEAD])} if HEAD in stored else {}
    head = untrained[HEAD] if untrained else target_tensor(target, HEAD)
    token_ids = torch.arange(len(head))
    if untrained and "d2t" in stored:
        untrained["d2t"] = torch.tensor(stored["d2t"].integers())
        token_ids += untrained["d2t"]
    if config.get("embed_requires_grad") or config["hidden_size"] != target_config["hidden_size"]:
        embedding = untrained[EMBEDDING] = _tensor(stored[EMBEDDING])
    else:
        embedding = target_tensor(target, TARGET_EMBEDDING)
    return DraftModel(network, embedding, head, token_ids, untrained)
