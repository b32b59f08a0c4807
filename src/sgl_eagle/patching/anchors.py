"""Decide whether a piece of code is the one that an anchor describes.

Both sides are compared as Python's own abstract syntax, which already forgets quotes, parentheses,
line breaks, trailing commas and comments. libcst's matchers compare concrete syntax, and cannot be
written as source code, which an anchor is.
"""

import ast
import re
import textwrap
from typing import Any

import libcst as cst

_PRINTER = cst.Module(body=[])
_STRINGS = (cst.SimpleString, cst.ConcatenatedString, cst.FormattedString)
_IGNORED = {"ctx", "kind", "type_comment"}
# With `...` as its body, an anchor may leave these parts of a compound statement out.
_OPTIONAL = {"orelse", "finalbody", "decorator_list", "returns", "bases", "keywords"}
_ANY_PARAMETERS = "_any_parameters"


class Anchor:
    """One statement or expression in source form, in which `...` is a wildcard."""

    def __init__(self, source: str, *, expression: bool) -> None:
        source = _as_python(textwrap.dedent(source).strip())
        self._expression = expression
        self._pattern = self._parse(source)
        if _is_wildcard(self._pattern):
            raise SyntaxError("an anchor must be more than a wildcard")
        node: cst.CSTNode
        if expression:
            node = cst.parse_expression(f"({source}\n)")
        else:
            node = cst.parse_statement(source)
            if isinstance(node, cst.SimpleStatementLine):
                node = node.body[0]
        self._kind = _STRINGS if isinstance(node, _STRINGS) else type(node)

    def matches(self, node: cst.CSTNode) -> bool:
        # Printing a node is the costly step, so nodes of another kind never get that far.
        return isinstance(node, self._kind) and _same(
            self._pattern, self._parse(_PRINTER.code_for_node(node))
        )

    def _parse(self, source: str) -> ast.AST:
        if self._expression:
            return ast.parse(f"({source}\n)", "anchor", "eval").body
        body = ast.parse(source, "anchor").body
        if len(body) != 1:
            raise SyntaxError(f"an anchor must be one statement, not {len(body)}")
        return body[0]


def _as_python(source: str) -> str:
    """Respell the two wildcards that Python's grammar lacks: `def f(...)` and `f(a=1, ...)`."""
    source = re.sub(r"(\bdef \w+)\(\.\.\.\)", rf"\1(*{_ANY_PARAMETERS})", source)
    try:
        ast.parse(source)
    except SyntaxError:
        return re.sub(r",\s*\.\.\.\s*,?\s*\)", ", **...)", source)
    return source


def _is_wildcard(pattern: object) -> bool:
    if isinstance(pattern, ast.Expr):
        pattern = pattern.value
    return isinstance(pattern, ast.Constant) and pattern.value is ...


def _is_any_body(pattern: object) -> bool:
    return (
        isinstance(pattern, list)
        and len(pattern) == 1
        and isinstance(pattern[0], ast.Expr)
        and _is_wildcard(pattern[0])
    )


def _same(pattern: Any, found: Any) -> bool:
    if isinstance(pattern, ast.expr) and _is_wildcard(pattern):
        return isinstance(found, ast.expr)
    if type(pattern) is not type(found):
        return False
    if isinstance(pattern, list):
        if _is_any_body(pattern):
            return bool(found)
        return len(pattern) == len(found) and all(map(_same, pattern, found))
    if not isinstance(pattern, ast.AST):
        return pattern == found
    if isinstance(pattern, ast.Call):
        return _same(pattern.func, found.func) and _same_arguments(pattern, found)
    if isinstance(pattern, ast.arguments) and getattr(pattern.vararg, "arg", "") == _ANY_PARAMETERS:
        return True
    optional = _OPTIONAL if _is_any_body(getattr(pattern, "body", None)) else set()
    return all(
        _same(value, getattr(found, field))
        for field, value in ast.iter_fields(pattern)
        if field not in _IGNORED and (value or field not in optional)
    )


def _same_arguments(pattern: ast.Call, found: ast.Call) -> bool:
    """After a last `...`, the call may have further positional and keyword arguments."""
    args, keywords = pattern.args, pattern.keywords
    if args and _is_wildcard(args[-1]):
        args = args[:-1]
    elif keywords and keywords[-1].arg is None and _is_wildcard(keywords[-1].value):
        keywords = keywords[:-1]
    else:
        return _same(args, found.args) and _same(keywords, found.keywords)
    return _same(args, found.args[: len(args)]) and all(
        any(_same(wanted, keyword) for keyword in found.keywords) for wanted in keywords
    )
