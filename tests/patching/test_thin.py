"""A patch's string holds imports, declarations, and a call behind at most a simple guard.

Anything more belongs in a module under runtime/, where mypy and an editor can see it.
"""

import ast
import textwrap

import pytest

from sgl_eagle.patching.series import load_series

MAX_STATEMENTS = 4  # not counting imports
NEVER = (ast.For, ast.While, ast.comprehension, ast.Try, ast.With, ast.Match, ast.Yield)
# By patch: what its strings may do all the same, and why.
EXCEPTIONS = {
    "count_proposed_drafts": ("arithmetic", "a call would be paid for each request in each round"),
    "draw_tokens_exactly": ("too many statements", "it rebinds three of `_tree_accept`'s locals"),
    "import_models_lazily": ("an else branch", "that branch is SGLang's own statement"),
    "pick_drafts": ("too many statements", "it declares three empty methods for us to override"),
    "stop_at_first_match": ("a long condition", "it saves a call for each request in each round"),
}


def faults_of(code):
    nodes = list(ast.walk(ast.parse(textwrap.dedent(code).strip())))

    def every(kind):
        return [node for node in nodes if isinstance(node, kind)]

    def operators(node):
        return sum(len(each.values) - 1 for each in ast.walk(node) if isinstance(each, ast.BoolOp))

    # `i + 1` is an index, not a calculation.
    sums = [node for node in every(ast.BinOp) if ast.unparse(node) != "i + 1"]
    found = {
        "a loop or block": every(NEVER),
        "too many statements": len(every(ast.stmt)) - len(every(ast.ImportFrom)) > MAX_STATEMENTS,
        "a function body": any(len(node.body) > 1 for node in every(ast.FunctionDef)),
        "an else branch": any(node.orelse for node in every(ast.If)),
        "a long condition": any(operators(node.test) > 1 for node in every(ast.If)),
        "arithmetic": any(not isinstance(node.left, ast.List) for node in sums),
    }
    return {fault for fault, is_found in found.items() if is_found}


def test_only_the_named_exceptions_hold_logic():
    found = {
        (name, fault)
        for name, patch in load_series().items()
        for edit in patch.edits
        for fault in faults_of(getattr(edit, "code", ""))
    }
    assert found == {(name, fault) for name, (fault, _why) in EXCEPTIONS.items()}


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("x = [f(y) for y in z]", "a loop or block"),
        ("a(); b(); c(); d(); e()", "too many statements"),
        ("def f(self): a(); b()", "a function body"),
        ("if a and (b or c): f()", "a long condition"),
        ("x = y * 2", "arithmetic"),
    ],
)
def test_logic_is_noticed(code, fault):
    assert faults_of(code) == {fault}
