"""A CUDA machine never imports the CPU backend."""

import ast
from pathlib import Path

import sgl_eagle
from sgl_eagle.patching.series import load_series
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree

CPU_TESTS = {"_is_cpu", "is_cpu()", "hidden_states.is_cpu"}


def backend_imports(node, on_cpu=False):
    """For each import of the backend, whether it is in a branch that only a CPU takes."""
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sgl_eagle.runtime.cpu"):
        yield on_cpu
    test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
    guarded = node.body if test in CPU_TESTS or test.endswith("device == 'cpu'") else []
    for child in ast.iter_child_nodes(node):
        yield from backend_imports(child, on_cpu or child in guarded)


def test_patched_sglang_imports_it_only_on_a_cpu():
    source = find_source()
    package = patched_tree(source) / "sglang"
    edits = [
        edit
        for patch in load_series().values()
        if patch.is_for(source.version)
        for edit in patch.edits_for(source.version)
    ]
    files = {edit.file: (package / edit.file).read_bytes() for edit in edits}
    imports = [
        (name, on_cpu)
        for name, code in files.items()
        for on_cpu in backend_imports(ast.parse(code))
    ]
    assert len(imports) >= 10
    assert [name for name, on_cpu in imports if not on_cpu] == []


def test_nothing_else_of_ours_imports_it():
    package = Path(sgl_eagle.__file__).parent
    others = [file for file in package.rglob("*.py") if package / "runtime/cpu" not in file.parents]
    assert len(others) > 20
    assert [file for file in others if "sgl_eagle.runtime.cpu" in file.read_text()] == []
