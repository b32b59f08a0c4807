"""The target and the drafter that `train` and `eval` are given, checked against the states."""

from collections.abc import Sequence
from pathlib import Path

from sgl_eagle.checkpoint.builtin import builtin_drafter
from sgl_eagle.checkpoint.layouts import LAYER_IDS
from sgl_eagle.checkpoint.target_weights import fetch_shared_tensors
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.models import Model, read_config
from sgl_eagle.launch.options import BUILTIN_DRAFTER
from sgl_eagle.train.data.dataset import StatesFolder
from sgl_eagle.train.model.draft_model import DraftModel, load_drafter

_TARGET_KEYS = ("hidden_size", "vocab_size", "num_attention_heads", "max_position_embeddings")


def fetch_target(name: str | None, sources: Sequence[StatesFolder]) -> Path:
    folder = fetch_shared_tensors(Model(name or sources[0].model, "target"))
    config = read_config(folder)
    if missing := [key for key in _TARGET_KEYS if type(config.get(key)) is not int]:
        raise SglEagleError(f"the target's config in {folder} has no {', '.join(missing)}")
    for source in sources:
        source.check_target(config, folder)
    return folder


def fetch_drafter(
    name: str, target: Path, states: StatesFolder, convention: str | None
) -> DraftModel:
    folder = builtin_drafter(target) if name == BUILTIN_DRAFTER else Model(name, "drafter").fetch()
    drafter = load_drafter(folder, target, convention)
    if (layers := drafter.network.config["eagle_config"][LAYER_IDS]) != states.layers:
        raise SglEagleError(
            f"{name} reads the outputs of layers {layers}, but {states.folder} holds those of "
            f"{states.layers}. Run `sgl-eagle drafter extract` with --drafter {name}."
        )
    return drafter
