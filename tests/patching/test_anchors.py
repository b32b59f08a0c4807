"""What an anchor matches: syntax, never layout."""

import ast
import random

import pytest

from sgl_eagle.patching import InsertAfter, ReplaceExpression

SAME = [
    ("f('a', 1000)", 'f(\n  "a",  # why\n  1_000,\n)'),
    ("x = 'ab'", "x = ('a'\n 'b')"),
    ("x = f'a{b}c'", 'x = (f"a{b}" "c")'),
    ("x, y = a + b", "(x, y) = ((a) + \\\n b)"),
    ("from a import b, c", "from a import (b,\n c,)"),
    ("x = ...", "x = [i for i in y]"),
    ("f(...)", "f()"),
    ("f(...)", "f(a, *b, c=1, **d)"),
    ("f(a, ...)", "f(a, b, c=1)"),
    ("f(..., b)", "f(a + 1, b)"),
    ("f(..., c=1)", "f(a, b=2, c=1)"),
    ("f(a, c=1, ...)", "f(a, c=1, d=2)"),
    ("if x: ...", "if x:\n a()\n b()\nelif y: c()\nelse: d()"),
    ("for a in ...: ...", "for a in b:\n c()\nelse: d()"),
    ("with a, b: ...", "with (a,\n b): c()"),
    ("try: ...\nexcept E: ...", "try: a()\nexcept E: b()\nfinally: c()"),
    ("def f(...): ...", "@cached\ndef f(a, b=1) -> int: return a"),
    ("class A: ...", "@dataclass\nclass A(B, metaclass=M): x = 1"),
]
DIFFERENT = [
    ("f(a)", "f(a, b)"),
    ("f(a)", "f(a, b=1)"),
    ("f(a)", "x = f(a)"),
    ("f(a, ...)", "f(b, a)"),
    ("f(a, ...)", "f()"),
    ("f(..., b)", "f(a, a, b)"),
    ("f(..., c=1)", "f(a, c=2)"),
    ("x = 1", "x = True"),
    ("x = 1", "x = 1.0"),
    ("x = 'a'", "x = b'a'"),
    ("x = y[a]", "x = y[a,]"),
    ("x = a + b * c", "x = (a + b) * c"),
    ("f()", "'f()'  # f()"),
    ("if x: ...", "if not x: a()"),
    ("if x: ...", "if y: a()\nelif x: b()"),
    ("if x: a()", "if x: a()\nelse: b()"),
    ("if x: ...\nelse: ...", "if x: a()"),
    ("def f(a): ...", "def f(a, b): pass"),
    ("def f(...): ...", "async def f(): pass"),
]


@pytest.mark.parametrize(("anchor", "code"), SAME)
def test_matches(attempt, anchor, code):
    outcome = attempt(f"{code}\n", InsertAfter(file="a.py", anchor=anchor, code="ours()"))
    assert outcome.files["a.py"].decode() == f"{code}\nours()\n"


@pytest.mark.parametrize(("anchor", "code"), DIFFERENT)
def test_does_not_match(attempt, anchor, code):
    (misfit,) = attempt(f"{code}\n", InsertAfter(file="a.py", anchor=anchor, code="a()")).misfits
    assert misfit.found == 0


def random_expression(shape, layout, depth=3):
    """An expression whose syntax depends only on `shape`, and whose looks only on `layout`."""

    def gap():
        return layout.choice(["", " ", "\n", "  # note\n\t"])

    kind = shape.choice(["name", "text", "call", "list", "sum"] if depth else ["name", "text"])
    if kind == "name":
        text = shape.choice("abc")
    elif kind == "text":
        text = layout.choice(["'{}z'", '"{}z"', "'''{}z'''", "('{}' 'z')"]).format(
            shape.choice("xy")
        )
    else:
        parts = [gap() + random_expression(shape, layout, depth - 1) + gap() for _ in range(2)]
        items = ",".join(parts) + layout.choice(["", ","])
        text = {"call": f"g({items})", "list": f"[{items}]", "sum": f"({'+'.join(parts)})"}[kind]
    return f"({gap()}{text}{gap()})" if layout.random() < 0.2 else text


@pytest.mark.parametrize("seed", range(60))
def test_layout_changes_no_match_and_survives_the_edit(attempt, seed):
    layout = random.Random(seed)

    def statement(shape):
        return f"y = hook({random_expression(random.Random(shape), layout)})"

    def syntax(source):
        return ast.dump(ast.parse(source))

    newline, indent = layout.choice(["\n", "\r\n"]), layout.choice(["\t", "  ", "    "])
    anchor = statement(seed)
    body = [statement(seed + offset) for offset in layout.choices(range(4), k=6)]
    body.insert(layout.randrange(7), statement(seed))
    hits = [syntax(line) == syntax(anchor) for line in body]

    def function(lines):
        return "".join(["def f():\n", *(f"{indent}{x}\n" for x in lines)]).replace("\n", newline)

    insert = InsertAfter(file="a.py", scope="f", anchor=anchor, code="ours()", count=sum(hits))
    after = [
        f"{line}\n{indent}ours()" if hit else line for line, hit in zip(body, hits, strict=True)
    ]
    assert attempt(function(body), insert).files["a.py"].decode() == function(after)

    call = anchor.removeprefix("y = ")
    replace = ReplaceExpression(file="a.py", anchor=call, code="ours", count=sum(hits))
    after = ["y = ours" if hit else line for line, hit in zip(body, hits, strict=True)]
    assert attempt(function(body), replace).files["a.py"].decode() == function(after)
