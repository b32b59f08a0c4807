"""Each edit, before and after."""

from textwrap import dedent

import pytest

from sgl_eagle.patching import (
    AddArgument,
    Append,
    InsertAfter,
    InsertBefore,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
    SwapImport,
)
from sgl_eagle.patching.errors import SourceError

FILE = "a.py"
CLASS = """\
class A:
    def f(self):
        start()

        # Why we step.
        step()  # one step
        return 1

    def g(self):
        step()
"""


@pytest.fixture
def edited(attempt):
    def edited(before, *edits):
        outcome = attempt(before, *edits)
        assert outcome.misfits == []
        return outcome.files[FILE] if isinstance(before, bytes) else outcome.files[FILE].decode()

    return edited


def test_insert_before_leaves_the_comment_with_its_statement(edited):
    edit = InsertBefore(file=FILE, scope="A.f", anchor="step()", code="ours()")
    assert edited(CLASS, edit) == CLASS.replace("        # Why", "        ours()\n        # Why")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f()", "f(k=1)"),
        ("x = [f(a, *b)]", "x = [f(a, *b, k=1)]"),
        ("f(\n    a,  # why\n)", "f(\n    a,  # why\nk=1)"),
    ],
)
def test_add_argument_keeps_the_other_arguments(edited, before, after):
    assert edited(before, AddArgument(file=FILE, anchor="f(...)", code="k=1")) == after


def test_insert_after_reindents_the_code(edited):
    code = """
        # Ours.
        if ready:
            ours(
                1,
            )
    """
    edit = InsertAfter(file=FILE, anchor="step()", code=code)
    after = "for _ in x:\n\tstep()\n\t# Ours.\n\tif ready:\n\t\tours(\n\t\t    1,\n\t\t)\n\tend()\n"
    assert edited("for _ in x:\n\tstep()\n\tend()\n", edit) == after


def test_replace_statement_keeps_the_lines_above(edited):
    edit = ReplaceStatement(file=FILE, scope="A.f", anchor="step()", code="a()\nb()")
    assert edited(CLASS, edit) == CLASS.replace("step()  # one step", "a()\n        b()")


def test_replace_statement_takes_a_compound_statement_whole(edited):
    before = "if x:\n    a()\nelif y:\n    b()\nelse:\n    c()\nd()\n"
    assert (
        edited(before, ReplaceStatement(file=FILE, anchor="if x: ...", code="e()")) == "e()\nd()\n"
    )


def test_count_edits_every_match_in_the_scope(edited):
    edit = ReplaceStatement(file=FILE, scope="A", anchor="step()", code="ours()", count=2)
    after = CLASS.replace("step()  # one step", "ours()").replace("step()", "ours()")
    assert edited(CLASS, edit) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a(); step(); b()  # c\n", "a()\nstep()\nours()\nb()  # c\n"),
        ("if x: step()\nelse: a(); b()\n", "if x:\n    step()\n    ours()\nelse: a(); b()\n"),
        ("step()", "step()\nours()"),
    ],
)
def test_statements_that_share_or_lack_a_line_end(edited, before, after):
    assert edited(before, InsertAfter(file=FILE, anchor="step()", code="ours()")) == after


@pytest.mark.parametrize(
    ("before", "anchor", "code", "after"),
    [
        ("y = Old(1)\n", "Old", "ours.New", "y = ours.New(1)\n"),
        ("y = 2 * x\n", "x", "a + b", "y = 2 * (a + b)\n"),
        ("if (\n    a\n    and b\n): pass\n", "a and b", "c or d", "if (\n    c or d\n): pass\n"),
        ("y = not(x)\n", "x", "z", "y = not(z)\n"),
        ("y = f(x)\n", "f(x)", "g(f(x))", "y = g(f(x))\n"),
        ("y = f'{x!r}'\n", "x", "z", "y = f'{z!r}'\n"),
        ("class A(Old): pass\n", "Old", "New", "class A(New): pass\n"),
        ("x.y = 1\n", "x", "z", "z.y = 1\n"),
        ("a[x], b = 1, 2\n", "x", "z", "a[z], b = 1, 2\n"),
    ],
)
def test_replace_expression(edited, before, anchor, code, after):
    assert edited(before, ReplaceExpression(file=FILE, anchor=anchor, code=code)) == after


def test_replace_expression_touches_only_loads(edited):
    bindings = dedent("""\
        import x, x.x as x
        from x import x
        x = [x, (x, *x)] = a.x = f(x=1)
        x += 1
        x: int = [0 for x in a] or (x := 1)
        del x
        for x in a: pass
        with a as x: pass
        try: pass
        except E as x: pass
        class x: pass
        def x(x, *, y=lambda x: 1): pass
        def g(): global x
        match a:
            case C(x=[*x]) | {"k": 1, **x}: pass
            case x: pass
    """)
    edit = ReplaceExpression(file=FILE, anchor="x", code="z", count=2)
    assert edited(bindings + "f(x={x: x})\n", edit) == bindings + "f(x={z: z})\n"


@pytest.mark.parametrize(
    ("before", "scope", "after"),
    [
        ("", "", "ours()"),
        ("# Licence\nimport a\n", "", "# Licence\nours()\nimport a\n"),
        (
            '"""Doc."""\nfrom __future__ import annotations\n\nimport a\n',
            "",
            '"""Doc."""\nfrom __future__ import annotations\nours()\n\nimport a\n',
        ),
        ('def f():\n  "Doc."\n  a()\n', "f", 'def f():\n  "Doc."\n  ours()\n  a()\n'),
        ("def f(): return 1\n", "f", "def f():\n    ours()\n    return 1\n"),
    ],
)
def test_prepend(edited, before, scope, after):
    assert edited(before, Prepend(file=FILE, scope=scope, code="ours()")) == after


def test_append(edited):
    edits = Append(file=FILE, scope="A.g", code="a()"), Append(file=FILE, code="b()")
    assert edited(CLASS, *edits) == CLASS + "        a()\nb()\n"


def test_swap_import_keeps_names_aliases_and_other_modules(edited):
    before = "from a.b import (\n    c as d,  # why\n    e,\n)\nfrom a.bc import f\nimport a.b\n"
    edit = SwapImport(file=FILE, module="a.b", to="ours.ops")
    assert edited(before, edit) == before.replace("from a.b ", "from ours.ops ")


def test_swap_import_of_a_relative_module_in_a_function(edited):
    before = "from ..b import c\ndef f():\n    if x:\n        from ..b import c\n"
    after = "from ..b import c\ndef f():\n    if x:\n        from ours import c\n"
    assert edited(before, SwapImport(file=FILE, scope="f", module="..b", to="ours")) == after


def test_a_scope_is_found_under_a_condition_but_not_under_another_definition(edited):
    before = "if x:\n    def f():\n        a()\nclass B:\n    def f():\n        a()\n"
    edit = ReplaceStatement(file=FILE, scope="f", anchor="a()", code="b()")
    assert edited(before, edit) == before.replace("a()", "b()", 1)


def test_an_edit_sees_the_edits_before_it(edited):
    edits = Append(file=FILE, code="b()"), InsertBefore(file=FILE, anchor="b()", code="c()")
    assert edited("a()\n", *edits) == "a()\nc()\nb()\n"


@pytest.mark.parametrize(
    ("head", "newline"),
    [
        (b"x = 1  \r\n\r\n", b"\r\n"),
        (b"\xef\xbb\xbfx = '\xc3\xa9'\n", b"\n"),
        (b"# coding: latin-1\nx = '\xe9'\n", b"\n"),
        (b"x = 1\ny = \\\r\n  2\r\n", b"\n"),
    ],
)
def test_encodings_and_line_ends_are_kept(edited, head, newline):
    before = head + b"step()" + newline
    edit = InsertAfter(file=FILE, anchor="step()", code="ours()")
    assert edited(before, edit) == before + b"ours()" + newline


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            InsertAfter(file=FILE, scope="A.f", anchor="gone()", code="a()"),
            "demo: a.py, in A.f: InsertAfter `gone()`: found 0, expected 1",
        ),
        (InsertAfter(file=FILE, anchor="step()", code="a()"), "`step()`: found 2, expected 1"),
        (Prepend(file=FILE, scope="A.h", code="a()"), "found 0, expected 1 (no such scope)"),
        (
            Append(file="b.py", code="a()"),
            "b.py: Append `the module`: found 0, expected 1 (no such",
        ),
        (SwapImport(file=FILE, module="m", to="n"), "`from m import ...`: found 0"),
        (InsertAfter(file=FILE, anchor="step(", code="a()"), "invalid anchor or code"),
        (InsertAfter(file=FILE, anchor="a()\nb()", code="a()"), "must be one statement"),
        (InsertAfter(file=FILE, anchor="...", code="a()"), "more than a wildcard"),
        (InsertAfter(file=FILE, anchor="start()", code="a("), "invalid anchor or code"),
        (ReplaceStatement(file=FILE, anchor="start()", code=""), "holds no statement"),
        (ReplaceExpression(file=FILE, anchor="start", code="a = 1"), "invalid anchor or code"),
        (InsertAfter(file=FILE, anchor="start()", code="break"), "does not compile"),
    ],
)
def test_a_misfit_is_named_and_spares_its_neighbours(attempt, edit, message):
    neighbour = Append(file=FILE, code="fine()")
    (misfit,) = attempt(CLASS, neighbour, edit, neighbour).misfits
    assert misfit.edit == edit
    assert message in str(misfit)


def test_prepend_refuses_a_scope_that_is_defined_twice(attempt):
    edit = Prepend(file=FILE, scope="f", code="a()")
    (misfit,) = attempt("def f(): pass\ndef f(): pass\n", edit).misfits
    assert misfit.found == 2


@pytest.mark.parametrize("content", [b"def f(:\n", b"x = '\xff'\n"])
def test_a_file_that_does_not_parse_is_a_misfit(attempt, content):
    (misfit,) = attempt(content, Append(file=FILE, code="a()")).misfits
    assert "does not parse" in str(misfit)


def test_a_file_that_already_calls_us_is_refused(attempt):
    with pytest.raises(SourceError, match=r"already patched: a\.py"):
        attempt("import sgl_eagle\n", Append(file=FILE, code="a()"))


@pytest.mark.parametrize("fields", [{"count": 0}, {"file": "../a.py"}, {"file": "/a.py"}])
def test_an_edit_checks_its_fields(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        InsertAfter(**{"file": FILE, "anchor": "a()", "code": "b()", **fields})
