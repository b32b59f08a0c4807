"""Forced calls, written as JSON and cut up in any way."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_eagle.runtime.tools.json_calls import JsonCallReader

TEXT = st.text('a "\\{}[],:\né😀', max_size=6)
VALUES = st.recursive(
    st.none() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
ARGUMENTS = st.dictionaries(TEXT | st.sampled_from(["name", "parameters"]), VALUES, max_size=3)
CALLS = st.lists(st.tuples(TEXT, ARGUMENTS), min_size=1, max_size=3)
LAYOUTS = st.sampled_from(
    [{}, {"indent": 1}, {"separators": (" , ", " : ")}, {"ensure_ascii": False}]
)


def read(chunks):
    """The content, and each call's name and arguments."""
    reader, content, calls = JsonCallReader(), "", []
    for chunk, last in [*((chunk, False) for chunk in chunks), ("", True)]:
        text, pieces = reader.feed(chunk, last)
        content += text
        for piece in pieces:
            calls += [[piece.name, ""]] * (piece.name is not None)
            calls[piece.call][1] += piece.arguments
    return content, calls


@settings(derandomize=True, deadline=None)
@given(CALLS, LAYOUTS, st.sampled_from(["", "\n", "So [1] or {2}.</think>\n"]), st.data())
def test_the_calls_come_back_and_any_cut_reads_alike(calls, layout, before, data):
    text = before + json.dumps([{"name": n, "parameters": p} for n, p in calls], **layout)
    content, found = read([text])
    assert content == before.rstrip()
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls

    text = text[: data.draw(st.just(len(text)) | st.integers(0, len(text)))]
    points = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    chunks = [text[a:b] for a, b in itertools.pairwise([0, *points, len(text)])]
    assert read(chunks) == read(text) == read([text])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('[{"name": "f", "parameters": {"a": "x', "", [["f", '{"a": "x']]),
        ('[{"name": "f", "parameters": {}}, {"name": "g', "", [["f", "{}"]]),
        ('[{"name": "f", "parameters": 1}]', "", [["f", "1"]]),
        ('[{"name": "f', '[{"name": "f', []),
    ],
)
def test_what_is_not_a_whole_call(text, content, calls):
    assert read(text) == (content, calls)
