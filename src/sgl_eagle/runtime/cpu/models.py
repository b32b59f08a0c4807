"""Import only the model that is served.

SGLang imports all of its models at start. On a CPU that takes longer than loading a small model,
and each one that needs an AMX kernel logs an error.
"""

import importlib
import re
from importlib.resources import files
from typing import Any

_PACKAGE = "sglang.srt.models"


class LazyModels(dict[str, type]):
    """The table of SGLang's model registry. After a miss, the registry imports every model."""

    def _load(self, architecture: str) -> None:
        definition = re.compile(rb"^class %b\b" % re.escape(architecture).encode(), re.MULTILINE)
        for file in files(_PACKAGE).iterdir():
            if file.name.endswith(".py") and definition.search(file.read_bytes()):
                try:
                    module = importlib.import_module(f"{_PACKAGE}.{file.name[:-3]}")
                except (ImportError, AttributeError):
                    continue
                entry = getattr(module, "EntryClass", [])
                for model in entry if isinstance(entry, list) else [entry]:
                    self.setdefault(model.__name__, model)

    def __contains__(self, architecture: object) -> bool:
        if isinstance(architecture, str) and not super().__contains__(architecture):
            self._load(architecture)
        return super().__contains__(architecture)

    def get(self, architecture: str, default: Any = None) -> Any:
        return self[architecture] if architecture in self else default  # noqa: SIM401
