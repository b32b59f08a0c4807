"""Hidden states on disk: a folder with `manifest.json` and safetensors shards.

A shard holds whole samples, end to end, one row per token:

    tokens [rows]            layers [rows, 3 * hidden]        final [rows, hidden]
    ids [samples]            lengths [samples]                prompt_lengths [samples]

`layers` is the drafter's input, and `final` is what the target's LM head reads. Both are bf16.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.formats import check_same_settings, check_stamp, publish, stamp
from sgl_eagle.datagen.corpus import Sample

FORMAT = "sgl-eagle-states"
VERSION = 1
SHARD_BYTES = 1 << 28


@dataclass(frozen=True)
class Entry:
    """Where one sample's rows are."""

    id: int
    shard: Path
    start: int
    length: int
    prompt_length: int

    def read(self, name: str) -> Tensor:
        with safe_open(self.shard, "pt") as tensors:
            return tensors.get_slice(name)[self.start : self.start + self.length]


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / "manifest.json"
    try:
        return check_stamp(path.read_bytes(), path, FORMAT, VERSION, made_by="extract")
    except OSError as error:
        raise SglEagleError(
            f"cannot read {path}: {error.strerror}. Give the --out of `sgl-eagle drafter extract`."
        ) from None


def read_entries(folder: Path) -> list[Entry]:
    return list(iter_entries(folder))


def iter_entries(folder: Path) -> Iterator[Entry]:
    for shard in sorted(folder.glob("shard-*.safetensors")):
        try:
            with safe_open(shard, "pt") as tensors:
                columns = [
                    tensors.get_tensor(n).tolist() for n in ("ids", "lengths", "prompt_lengths")
                ]
        except (OSError, SafetensorError) as error:
            raise SglEagleError(
                f"{shard} is damaged: {error}. Delete it and run `sgl-eagle drafter extract` again."
            ) from None
        start = 0
        for number, length, prompt_length in zip(*columns, strict=True):
            yield Entry(number, shard, start, length, prompt_length)
            start += length


def check_folder(folder: Path, settings: dict[str, Any]) -> None:
    """Refuse a folder that is neither new nor begun with these settings. Writes nothing."""
    if (folder / "manifest.json").exists():
        check_same_settings(read_manifest(folder), settings, folder)
    elif folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise SglEagleError(f"{folder} holds other files. Choose an empty folder for --out.")


class StatesWriter:
    """Adds shards to a folder that is new, or was begun with the same settings."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder = folder
        self._pending: list[tuple[Sample, dict[str, Tensor]]] = []
        self._bytes = 0
        self._partial = folder / ".partial"
        check_folder(folder, settings)
        if not (folder / "manifest.json").exists():
            self._partial.write_text(json.dumps(stamp(FORMAT, VERSION, settings), indent=2) + "\n")
            publish(self._partial, folder / "manifest.json")

    def add(self, sample: Sample, states: dict[str, Tensor]) -> None:
        self._pending.append((sample, states))
        self._bytes += sum(tensor.nbytes for tensor in states.values())
        if self._bytes >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        samples, states = zip(*self._pending, strict=True)
        tensors = {
            "tokens": torch.tensor([t for sample in samples for t in sample.token_ids]).int(),
            "layers": torch.cat([state["layers"] for state in states]),
            "final": torch.cat([state["final"] for state in states]),
            "ids": torch.tensor([sample.id for sample in samples]),
            "lengths": torch.tensor([len(sample.token_ids) for sample in samples]),
            "prompt_lengths": torch.tensor([len(sample.prompt_ids) for sample in samples]),
        }
        try:
            save_file(tensors, self._partial, metadata={"format": FORMAT, "version": str(VERSION)})
        except SafetensorError as error:  # safetensors reports a full disk as its own error.
            raise SglEagleError(f"cannot write {self._folder}: {error}") from None
        # safetensors makes its files private. Whoever may read the manifest may read the shards.
        self._partial.chmod((self._folder / "manifest.json").stat().st_mode & 0o666)
        # A sample is in one shard only, so the smallest id makes a unique name.
        name = f"shard-{min(sample.id for sample in samples):08d}.safetensors"
        publish(self._partial, self._folder / name)
        self._pending, self._bytes = [], 0
