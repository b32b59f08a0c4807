"""The patched SGLang, imported into the process that runs the tests."""

import importlib
import sys

import pytest

from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree


@pytest.fixture(scope="session")
def sglang():
    """Imports a module of the patched SGLang, by its path under `sglang.srt`."""
    tree = str(patched_tree(find_source()))
    sys.path.insert(0, tree)
    try:
        package = importlib.import_module("sglang")
    finally:
        sys.path.remove(tree)
    assert package.__file__.startswith(tree)
    return lambda name: importlib.import_module(f"sglang.srt.{name}")
