"""Where a stop matches, against a search of every place."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_eagle.runtime.api.stops import regex_start, string_start


@settings(derandomize=True, database=None)
@given(st.text("ab.", min_size=1, max_size=3), st.text("ab.", max_size=12), st.integers(0, 12))
def test_the_first_match_that_ends_past_the_protected_text(stop, text, protected):
    starts = (at for at in range(len(text)) if text.startswith(stop, at))
    expected = next((at for at in starts if at + len(stop) > protected), -1)
    assert string_start(stop, text, protected) == expected
    assert regex_start(re.escape(stop), text, protected) == expected


def test_a_regex_may_start_in_the_protected_text_and_keeps_its_anchors():
    assert regex_start(r"\d+", "a12", 2) == 1
    assert regex_start(r"\d+", "a12b", 3) == -1
    assert regex_start(r"^a", "aa", 1) == -1
    assert regex_start(r"x*", "ab", 2) == -1
