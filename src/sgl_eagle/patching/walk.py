"""Rewrite the scopes, statements or expressions of a libcst tree.

libcst's own transformers rebuild and validate every node they pass, which takes seconds on SGLang's
larger files. These walks rebuild only the path to a change, and share the rest with the old tree.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

Rewrite = Callable[[Any], Any]
Lines = list[cst.BaseStatement]

_BLOCK_FIELDS = ("body", "handlers", "orelse", "finalbody", "cases")
_LAYOUT_FIELDS = {"lpar", "rpar", "comma", "semicolon", "header", "footer", "leading_lines"}
# What stands in these fields is bound or named, not read.
_UNREAD_FIELDS = {"attr", "keyword", "name", "rest", "target"}
_UNPACKING = (cst.Tuple, cst.List, cst.Element, cst.StarredElement)
_ONE_LINE = (cst.SimpleStatementLine, cst.SimpleStatementSuite)


def rewrite_scopes(node: Any, path: Sequence[str], rewrite: Rewrite) -> Any:
    """Pass each definition at `path` to `rewrite`. A name can have several: a property has two."""
    if not path:
        return rewrite(node)

    def search(child: Any) -> Any:
        if isinstance(child, cst.FunctionDef | cst.ClassDef):
            wanted = child.name.value == path[0]
            return rewrite_scopes(child, path[1:], rewrite) if wanted else child
        return child if isinstance(child, _ONE_LINE) else _map(child, _BLOCK_FIELDS, search)

    return _map(node, _BLOCK_FIELDS, search)


def rewrite_statements(
    node: Any, matches: Callable[[Any], bool], rewrite: Callable[[Any], Lines]
) -> Any:
    """Put `rewrite(line)` in place of each statement under `node` that `matches`."""

    def expand(line: Any) -> list[Any]:
        if not isinstance(line, _ONE_LINE):
            matched, line = matches(line), descend(line)
            return rewrite(line) if matched else [line]
        hits = [matches(statement) for statement in line.body]
        if not any(hits):
            return [line]
        parts = zip(_split(line), hits, strict=True)
        return [new for part, hit in parts for new in (rewrite(part) if hit else [part])]

    def descend(child: Any) -> Any:
        if isinstance(child, cst.SimpleStatementSuite):
            lines = expand(child)
            return child if lines[0] is child else cst.IndentedBlock(body=lines)
        if isinstance(child, cst.Module | cst.IndentedBlock):
            lines = [new for line in child.body for new in expand(line)]
            return child if _identical(lines, child.body) else child.with_changes(body=lines)
        return _map(child, _BLOCK_FIELDS, descend)

    return descend(node)


def rewrite_body(scope: Any, rewrite: Callable[[Lines], Lines]) -> Any:
    """Pass the statements of a module, class or function to `rewrite`."""
    if isinstance(scope, cst.Module):
        return scope.with_changes(body=rewrite(list(scope.body)))
    block = scope.body
    if isinstance(block, cst.SimpleStatementSuite):
        block = cst.IndentedBlock(body=_split(block))
    return scope.with_changes(body=block.with_changes(body=rewrite(list(block.body))))


def rewrite_loads(node: Any, matches: Callable[[Any], bool], rewrite: Rewrite) -> Any:
    """Put `rewrite(expression)` in place of each expression that is read and `matches`."""

    def visit(child: Any, read: bool) -> Any:
        if isinstance(child, cst.Import | cst.ImportFrom):
            return child
        matched = read and matches(child)
        for field in _syntax_fields(child.__class__):
            child = _map(child, (field,), functools.partial(visit, read=_reads(child, field, read)))
        return rewrite(child) if matched else child

    return visit(node, read=True)


def _reads(node: cst.CSTNode, field: str, node_is_read: bool) -> bool:
    if isinstance(node, _UNPACKING):
        return node_is_read
    if isinstance(node, cst.ConcatenatedString):
        return False  # Its pieces are one literal, however a formatter has cut it.
    if isinstance(node, cst.MatchKeywordElement):
        return field != "key"
    return field not in _UNREAD_FIELDS


@functools.cache
def _syntax_fields(kind: Any) -> tuple[str, ...]:
    names = (field.name for field in dataclasses.fields(kind))
    return tuple(name for name in names if "whitespace" not in name and name not in _LAYOUT_FIELDS)


def _map(node: Any, fields: Sequence[str], rewrite: Rewrite) -> Any:
    """Rewrite the children in `fields`. If none changes, the result is `node` itself."""
    changes = {}
    for field in fields:
        old = getattr(node, field, None)
        if isinstance(old, list | tuple):
            children = [rewrite(child) for child in old]
            if not _identical(children, old):
                changes[field] = children
        elif isinstance(old, cst.CSTNode) and (new := rewrite(old)) is not old:
            changes[field] = new
    return node.with_changes(**changes) if changes else node


def _identical(new: Sequence[object], old: Sequence[object]) -> bool:
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))


def _split(line: cst.SimpleStatementLine | cst.SimpleStatementSuite) -> Lines:
    """Give each statement of `a; b`, or of the body of `if x: a`, a line of its own."""
    if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
        return [line]
    lines = [
        cst.SimpleStatementLine([statement.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)])
        for statement in line.body
    ]
    lines[0] = lines[0].with_changes(leading_lines=getattr(line, "leading_lines", ()))
    lines[-1] = lines[-1].with_changes(trailing_whitespace=line.trailing_whitespace)
    return list(lines)
