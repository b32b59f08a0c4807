"""Models on disk: finding one by folder or Hugging Face id, and reading its files without torch."""

import errno
import json
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sgl_eagle.common.errors import SglEagleError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
# A repository often holds its weights in several formats. Only the first one found is fetched.
_WEIGHT_FORMATS = ["*.safetensors", "*.bin", "*.pt"]
_OTHER_COPIES = ["original/*", "metal/*", "onnx/*", "training_args.bin"]
SAFETENSORS_INDEX = "model.safetensors.index.json"
DOWNLOAD_AGAIN = "Download or copy it again."
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_WRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.EIO)


class StorageError(SglEagleError):
    """A download failed on this machine's side, so asking the hub in another way is no use."""


def storage_advice(failure: str) -> str | None:
    """What to do if a download's failure names a fault of the disk.

    It goes by the text, as that is all that pip and the hub's Xet client, in Rust, pass on.
    """
    for codes, advice in ((_NO_ROOM, "Free some space"), (_NOT_WRITABLE, "Make it writable")):
        if any(os.strerror(code) in failure for code in codes):
            return advice
    return None


@dataclass(frozen=True)
class Model:
    """A model as the user named it. `role` is what error messages call it."""

    name: str
    role: str = "model"
    revision: str | None = None
    download_dir: str | None = None

    @property
    def left_to_sglang(self) -> bool:
        """Object stores, single files and ModelScope have their own loaders in SGLang."""
        modelscope = os.environ.get("SGLANG_USE_MODELSCOPE", "").lower() in ("1", "true")
        return "://" in self.name or Path(self.name).is_file() or modelscope

    @property
    def is_folder(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    @property
    def is_on_hub(self) -> bool:
        """As far as its name tells."""
        return not (self.is_folder or self.left_to_sglang) and bool(_HUB_ID.fullmatch(self.name))

    def locate(self) -> Path:
        """The folder that holds the config. For a hub model, nothing else need be there yet."""
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            if not any((folder / name).is_file() for name in ("config.json", "params.json")):
                raise SglEagleError(f"the {self.role} folder {folder} has no config.json")
            return folder.absolute()
        if not _HUB_ID.fullmatch(self.name):
            raise SglEagleError(f"the {self.role} folder {self.name} does not exist")
        return Path(self._from_hub("hf_hub_download", filename="config.json")).parent

    def fetch(self, *, weights: bool = True) -> Path:
        """The folder with all that serving needs, downloaded if need be."""
        folder = self.locate()
        if not self.is_folder:
            for pattern in _WEIGHT_FORMATS:
                wanted = [*_SMALL_FILES, pattern] if weights else _SMALL_FILES
                folder = self._snapshot(folder.name, wanted)
                if not weights or any(folder.glob(pattern)):
                    break
        if weights and not has_weights(folder):
            raise SglEagleError(f"the {self.role} {self.name} has no weights (*.safetensors)")
        return folder

    def _snapshot(self, commit: str, wanted: list[str]) -> Path:
        """The files of the config's commit. A mirror may name a newer one that it does not hold."""
        patterns = {"allow_patterns": wanted, "ignore_patterns": _OTHER_COPIES}
        try:
            return Path(replace(self, revision=commit)._from_hub("snapshot_download", **patterns))
        except StorageError:
            raise
        except SglEagleError as first:
            # With the hub out of reach, the client turns to its cache only for a branch or a tag.
            offline = {"local_files_only": True} if self.revision == commit else {}
            try:
                return Path(self._from_hub("snapshot_download", **patterns, **offline))
            except SglEagleError:
                if offline:  # That the cache lacks the files is no cause.
                    raise first from None
                raise

    def _from_hub(self, function: str, **arguments: Any) -> str:
        import huggingface_hub

        try:
            return getattr(huggingface_hub, function)(
                self.name, revision=self.revision, cache_dir=self.download_dir, **arguments
            )
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            raise self._download_error(error) from None

    def _download_error(self, error: Exception) -> SglEagleError:
        from huggingface_hub import constants, errors

        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        status = next((each.status_code for each in responses if each is not None), None)
        remote = status or isinstance(error, errors.EntryNotFoundError)
        if not remote and (advice := storage_advice(str(error))):
            return StorageError(
                f"cannot save the {self.role} {self.name} in "
                f"{self.download_dir or constants.HF_HUB_CACHE}: {error}\n"
                f"{advice}, or choose another folder with --download-dir or HF_HUB_CACHE."
            )
        if constants.HF_HUB_OFFLINE:
            advice = "HF_HUB_OFFLINE is set, and the cache lacks it. Unset that to download it."
        elif isinstance(error, errors.RevisionNotFoundError):
            advice = f"It has no revision {self.revision}."
        elif status in (401, 403) or isinstance(error, errors.RepositoryNotFoundError):
            advice = "Check the name. For a gated or private model, set HF_TOKEN."
        elif status == 404 or isinstance(error, errors.HFValidationError):
            advice = "Check the name, and that the repository holds a config.json."
        else:
            advice = "Check the network, and any proxy or HF_ENDPOINT. Then try again."
        return SglEagleError(
            f"the {self.role} {self.name} is not a folder here, and Hugging Face did not give it: "
            f"{cause}\n{advice}"
        )


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FORMATS)


def read_config(folder: Path, *, outer: bool = False) -> dict[str, Any]:
    """The language model's config. A multimodal model nests it; `outer` keeps the nesting."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
        return {**config, **({} if outer else config.get("text_config") or {})}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise SglEagleError(f"cannot read {path}: {error}. It must hold one JSON object.") from None


def damaged(file: Path, cause: object) -> SglEagleError:
    return SglEagleError(f"{file} is damaged: {cause}. {DOWNLOAD_AGAIN}")


def safetensors_header(file: Path) -> tuple[int, dict[str, Any]]:
    """The byte at which the data start, and each tensor's dtype, shape and data offsets."""
    # No library does this: safetensors hides the offsets, which are the only way to map bf16
    # without torch, and huggingface_hub's parser misses a truncated file and caps the header.
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length > file.stat().st_size:
                raise ValueError("it has no safetensors header")
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        end = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if file.stat().st_size < end:
            raise ValueError(f"it has {file.stat().st_size} of {end} bytes")
        fields = ("dtype", "shape", "data_offsets")
        return 8 + length, {name: {key: e[key] for key in fields} for name, e in header.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(file, error) from None


def tensor_shapes(file: Path) -> dict[str, list[int]]:
    return {name: entry["shape"] for name, entry in safetensors_header(file)[1].items()}


def count_parameters(folder: Path) -> int:
    files = folder.glob("model*.safetensors")
    return sum(math.prod(shape) for file in files for shape in tensor_shapes(file).values())
