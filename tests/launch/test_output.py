import io
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from sgl_eagle.launch.hardware import Gpu, Hardware
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.output import HOLD_SECONDS, StartupFilter
from sgl_eagle.launch.plan import make_plan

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
ROUTINE = """\
[2026-01-01 00:00:00] server_args={'model_path': 'm'}
[2026-01-01 00:00:01 TP1] Fixing v5 tokenizer component mismatch for m: decoder A -> B
/x/environ.py:1: UserWarning: Environment variable SGL_EAGLE_FORK is deprecated, please use Y
  warnings.warn(
[2026-01-01 00:00:02] INFO:     127.0.0.1:5 - "GET /ready HTTP/1.1" 503 Service Unavailable
"""
OTHER_HARDWARE = """\
/x/awq.py:1: UserWarning: Only CUDA, HIP and XPU support AWQ currently.
  warnings.warn(f"Only CUDA, HIP and XPU support AWQ currently.")
[2026-01-01 00:00:03] CPU device enabled, using torch native backend, low performance expected.
[2026-01-01 00:00:04 TP0] Cannot detect CUDA architecture.
"""
WARNINGS = """\
[2026-01-01 00:00:05] Fail to set RLIMIT_NOFILE: current limit exceeds maximum limit
/x/environ.py:1: UserWarning: Environment variable SGL_OTHER is deprecated, please use Y
  warnings.warn(
[2026-01-01 00:00:06] Could not read server_args=x
"""
GPU = Hardware((Gpu("NVIDIA B200", 180 * 10**9),), cuda_packages=True)


def filtered(text, notices=()):
    log = io.StringIO()
    output = StartupFilter(log, notices)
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


def test_a_traceback_is_shown_once_it_is_overdue(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("sgl_eagle.launch.output.time", SimpleNamespace(monotonic=lambda: now[0]))
    output, log = filtered(FAILURE)
    now[0] += HOLD_SECONDS - 1
    output.feed("\n")  # A later line does not put it off.
    assert (output.show_held(HOLD_SECONDS), log.getvalue()) == (False, "")
    now[0] += 1
    assert (output.show_held(HOLD_SECONDS), log.getvalue()) == (True, f"{FAILURE}\n")
    assert not output.show_held(HOLD_SECONDS)


def test_no_line_is_lost_or_repeated_wherever_a_start_hangs():
    rng, lines = random.Random(0), f"loading\n{FAILURE}".splitlines(keepends=True)
    for end in range(len(lines) + 1):
        output, log = filtered("")
        for line in lines[:end]:
            output.feed(line)
            if rng.random() < 0.3:
                output.show_held()
        output.show_held()
        assert log.getvalue() == "".join(lines[:end])


def test_what_was_reported_in_a_line_is_not_shown_later():
    (failed, first), (survived, second) = filtered(FAILURE), filtered(FAILURE)
    Path(re.search(r"is in (.*)\.\)", failed.failure())[1]).unlink()
    survived.ready()
    assert not failed.show_held() and not survived.show_held()
    assert "Traceback" not in first.getvalue() + second.getvalue()


def test_a_running_server_hides_nothing():
    output, log = filtered("", make_plan(parse_options([]), Hardware()).hidden_notices)
    output.ready()
    for line in (FAILURE + ROUTINE).splitlines(keepends=True):
        output.feed(line)
    assert log.getvalue() == FAILURE + ROUTINE
    assert output.failure() is None


def shown(flags, hardware):
    plan = make_plan(parse_options(flags), hardware)
    return filtered(ROUTINE + OTHER_HARDWARE + WARNINGS, plan.hidden_notices)[1].getvalue()


@pytest.mark.parametrize("flags", ["", "--log-level info", "--log-level-http debug"])
def test_a_start_hides_notices_and_no_warning(flags):
    assert shown(flags.split(), Hardware()) == WARNINGS
    assert shown(flags.split(), GPU) == OTHER_HARDWARE + WARNINGS


@pytest.mark.parametrize("flags", ["--log-level debug", "--log-level=DEBUG", "--config {yaml}"])
def test_a_start_at_debug_level_hides_nothing(tmp_path, flags):
    (tmp_path / "c.yaml").write_text("log_level: debug\n")
    flags = flags.format(yaml=tmp_path / "c.yaml").split()
    assert shown(flags, Hardware()) == shown(flags, GPU) == ROUTINE + OTHER_HARDWARE + WARNINGS
    assert "PYTHONWARNINGS" not in make_plan(parse_options(flags), Hardware()).environment


def test_a_progress_bar_is_hidden_unless_a_message_broke_into_it():
    output, log = filtered("", make_plan(parse_options([]), GPU).hidden_notices)
    bar = "\r  0%|   | 0/2 [00:00<?, ?it/s]\rCapturing batches: 100%|###| 2/2 [00:01, 2it/s] "
    broken = [f"{bar}[2026-01-01 00:00:00] Out of memory\n", f"{bar}UserWarning: see [1]\n"]
    for line in (f"{bar}\n", *broken):
        output.feed(line)
    assert log.getvalue() == "".join(broken)
