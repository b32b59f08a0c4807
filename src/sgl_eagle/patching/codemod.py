"""Carry out one edit on one parsed module."""

import ast
import itertools
import textwrap
from collections.abc import Callable
from typing import Any

import libcst as cst
from libcst.helpers import get_full_name_for_node

from sgl_eagle.patching import edits, walk
from sgl_eagle.patching.anchors import Anchor
from sgl_eagle.patching.walk import Lines, Rewrite

# These bind tighter than any operator, so they can stand anywhere without parentheses.
_PRIMARIES = (
    cst.Name,
    cst.Attribute,
    cst.Call,
    cst.Subscript,
    cst.List,
    cst.SimpleString,
    cst.BaseNumber,
)


def apply_edit(module: cst.Module, edit: edits.Edit) -> tuple[cst.Module, int | None]:
    """The edited module and the number of matches, which is None if the scope does not exist."""
    scopes: list[cst.CSTNode] = []
    matches: list[cst.CSTNode] = []

    def counted(rewrite: Rewrite, seen: list[cst.CSTNode] = matches) -> Rewrite:
        def record(node: cst.CSTNode) -> Any:
            seen.append(node)
            return rewrite(node)

        return record

    path = edit.scope.split(".") if edit.scope else []
    module = walk.rewrite_scopes(module, path, counted(_scope_rewrite(edit, counted), scopes))
    return module, len(matches) if scopes else None


def _scope_rewrite(edit: edits.Edit, counted: Callable[[Rewrite], Rewrite]) -> Rewrite:
    match edit:
        case edits.Prepend():
            prepend = counted(lambda body: _prepend(_statements(edit.code), body))
            return lambda scope: walk.rewrite_body(scope, prepend)
        case edits.Append():
            append = counted(lambda body: body + _statements(edit.code))
            return lambda scope: walk.rewrite_body(scope, append)
        case edits.SwapImport():
            swap = counted(lambda line: [_import_from(edit.to, line)])
            return lambda scope: walk.rewrite_statements(
                scope, lambda statement: _imported_module(statement) == edit.module, swap
            )
        case edits.ReplaceExpression():
            anchor = Anchor(edit.anchor, expression=True)
            replace = counted(lambda old: _expression(edit.code, old))
            return lambda scope: walk.rewrite_loads(scope, anchor.matches, replace)
        case edits.AddArgument():
            anchor = Anchor(edit.anchor, expression=True)
            extend = counted(lambda call: _with_argument(edit.code, call))
            return lambda scope: walk.rewrite_loads(scope, anchor.matches, extend)
        case edits.AnchoredEdit():
            anchor = Anchor(edit.anchor, expression=False)
            place = counted(lambda line: _place(edit, line))
            return lambda scope: walk.rewrite_statements(scope, anchor.matches, place)
    raise TypeError(f"{edit!r} is not an edit")


def _place(edit: edits.AnchoredEdit, line: Any) -> Lines:
    code = _statements(edit.code)
    if isinstance(edit, edits.InsertAfter):
        return [line, *code]
    if isinstance(edit, edits.ReplaceStatement):
        return _below(line.leading_lines, code)
    # A comment above the anchor is about the anchor, so only the blank lines stay above the code.
    blanks = list(itertools.takewhile(lambda empty: not empty.comment, line.leading_lines))
    return [
        *_below(blanks, code),
        line.with_changes(leading_lines=line.leading_lines[len(blanks) :]),
    ]


def _prepend(code: Lines, body: list[Any]) -> Lines:
    start = 0 if cst.Module(body=body).get_docstring() is None else 1
    for index, line in enumerate(body):
        statements = line.body if isinstance(line, cst.SimpleStatementLine) else ()
        if "__future__" in map(_imported_module, statements):
            start = index + 1
    return body[:start] + code + body[start:]


def _statements(code: str) -> Lines:
    code = textwrap.dedent(code).strip() + "\n"
    if not ast.parse(code, "code").body:
        raise SyntaxError("the code holds no statement; write `pass` for none")
    module = cst.parse_module(code)
    return _below(module.header, list(module.body))


def _below(empty_lines: Any, code: list[Any]) -> Lines:
    """`code` with blank and comment lines above it."""
    return [code[0].with_changes(leading_lines=[*empty_lines, *code[0].leading_lines]), *code[1:]]


def _expression(code: str, old: cst.BaseExpression) -> cst.BaseExpression:
    code = textwrap.dedent(code).strip()
    ast.parse(code, "code", "eval")
    new = cst.parse_expression(code)
    # The old parentheses may be what lets the line break, or what parts it from a keyword.
    if old.lpar:
        return new.with_changes(lpar=[*old.lpar, *new.lpar], rpar=[*new.rpar, *old.rpar])
    if new.lpar or isinstance(new, _PRIMARIES):
        return new
    return new.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _with_argument(code: str, call: cst.BaseExpression) -> cst.Call:
    model: Any = _expression(f"f({code.strip()})", call)
    if not isinstance(call, cst.Call) or len(model.args) != 1 or not model.args[0].keyword:
        raise SyntaxError("the anchor must be a call, and the code one `name=value`")
    # It goes last, after any trailing comma and line break, so the others keep their bytes.
    return call.with_changes(args=[*call.args, *model.args])


def _imported_module(statement: cst.CSTNode) -> str | None:
    if not isinstance(statement, cst.ImportFrom):
        return None
    name = get_full_name_for_node(statement.module) if statement.module else None
    return "." * len(statement.relative) + (name or "")


def _import_from(module: str, line: cst.SimpleStatementLine) -> cst.SimpleStatementLine:
    model: Any = _statements(f"from {module} import _")[0]
    swapped = line.body[0].with_changes(
        module=model.body[0].module, relative=model.body[0].relative
    )
    return line.with_changes(body=[swapped])
