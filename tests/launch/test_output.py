import io
import re
from pathlib import Path

from sgl_eagle.launch.output import StartupFilter

FAILURE = """\
[TP0] Scheduler hit an exception: Traceback (most recent call last):
  File "a.py", line 1, in f
KeyError: 'x'

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "a.py", line 3, in f
ValueError: Not enough memory.

Received sigquit from a child process. It usually means the child failed.
Traceback (most recent call last):
  File "b.py", line 9, in wait
EOFError
"""


def filtered(text):
    log = io.StringIO()
    output = StartupFilter(log)
    for line in text.splitlines(keepends=True):
        output.feed(line)
    return output, log


def test_a_failed_start_gives_its_first_cause_and_saves_the_rest():
    output, log = filtered(f"loading\n{FAILURE}")
    message, saved = re.fullmatch(
        r"(.*)\n\(The traceback is in (.*)\.\)", output.failure()
    ).groups()
    assert (log.getvalue(), message) == ("loading\n", "Not enough memory.")
    assert Path(saved).read_text() == FAILURE
    Path(saved).unlink()


def test_a_traceback_that_the_start_survived_is_still_mentioned():
    output, log = filtered("Traceback (most recent call last):\n  File x\nOSError: no\nloaded\n")
    output.ready()
    assert log.getvalue() == "loaded\nsgl-eagle: SGLang started in spite of: OSError: no\n"


def test_a_running_server_hides_nothing():
    output, log = filtered("")
    output.ready()
    for line in FAILURE.splitlines(keepends=True):
        output.feed(line)
    assert log.getvalue() == FAILURE
    assert output.failure() is None
