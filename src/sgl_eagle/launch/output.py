"""The server's output on its way to the user.

All of the server's processes write to one pipe, so it is filtered here and not with logging
filters, which each spawned process would have to install before it imports SGLang.
"""

import re
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import TextIO

from sgl_eagle.common.console import write_line

# A start that fails has ended by then. One that has not may be hanging.
HOLD_SECONDS = 10

_TRACEBACK = "Traceback (most recent call last):"
_BETWEEN_TRACEBACKS = ("During handling of the above", "The above exception was the direct cause")
# What SGLang logs as it shuts down after a failure.
_AFTERMATH = re.compile(r"Received sigquit|kill_process_tree called|scheduler .* (died|is dead)")

# The starts of lines that only --log-level debug shows. A line that is not listed always appears.
ROUTINE_NOTICES = (
    r"server_args=",
    r"Fixing v5 tokenizer component mismatch ",
    r"AdaptiveSpeculativeParams initialized: ",
    r"Init Unified Radix Cache\. |Tree cache initialized: ",
    r"INFO: +(Started server process|Waiting for application startup|Application startup complete)",
    r"Engine startup timings |Init parallel ends\. ",
    # A bar reaches us only once it is full. One that another message broke into is shown.
    r"(\r(Capturing batches|Multi-thread loading shards:| +0%)[^\r[]*\[[^]]*\] *)+$",
    # SGLang's warm-up request.
    r'INFO: +\S+ - "(GET /model_info|POST /generate|POST /freeze_gc) HTTP/1\.1" 200 ',
    r"Prefill batch, ",
    # Our own polling, until the server is ready.
    r'INFO: +\S+ - "GET /ready HTTP/1\.1" (503|200) ',
    # SGLang 0.5.23 takes our variables for old spellings of its own.
    r".*: UserWarning: Environment variable SGL_EAGLE_\w+ is deprecated",
)
# These are about hardware that a CPU server does not use. On a GPU they matter, and appear.
CPU_NOTICES = (
    r".*: UserWarning: (Only CUDA|Triton is not supported)",
    r"CPU device enabled, using torch native backend",  # It means that there is no AMX.
    r"Cannot detect CUDA architecture",
    r"Cuda graph is disabled because of using torch native attention backend",
    r"Disable prefill CUDA graph because cuda_graph_config resolved ",
    r"Non-overlap \(synchronous\) spec v2 is used ",
    r"SPECULATIVE_MOE_\w+ is not initialized, using ",
    r"Memory baseline taken\. |Memory pool end\. ",
    # On a GPU these report what each graph takes of its memory.
    r"Capture (draft \w+ CUDA graph (begin|end)|target \w+ cpu graph end)\. ",
)


class NoticeFilter:
    """Picks out the lines that start with one of `notices`, after any time and rank in brackets."""

    def __init__(self, notices: Sequence[str] = ()) -> None:
        self._patterns = [re.compile(rf"(\[[^]]*\] )?({notice})") for notice in notices]
        self._after_python_warning = False

    def hides(self, line: str) -> bool:
        # Python prints the line of source that raised a warning below it.
        quotes_source = self._after_python_warning and line.startswith("  warnings.warn(")
        listed = any(pattern.match(line) for pattern in self._patterns)
        self._after_python_warning = listed and "UserWarning: " in line
        return listed or quotes_source


class StartupFilter:
    """Until the server is ready, drops the given notices and holds tracebacks back.

    One refusal makes SGLang print a traceback from each process that hears of it. Holding them
    lets a failed start end in one message. One thread feeds it lines, while another asks.
    """

    def __init__(self, log: TextIO, notices: Sequence[str] = ()) -> None:
        self._log = log
        self._notices = NoticeFilter(notices)
        self._held: list[str] = []
        self._shown = 0
        # When the first held line that has not been shown came.
        self._held_since = 0.0
        self._lock = threading.Lock()
        self._causes: list[str] = []
        self._in_traceback = False
        self._chained = False
        self._starting = True

    def feed(self, line: str) -> None:
        if self._starting and self._notices.hides(line):
            return
        with self._lock:
            if self._starting and self._belongs_to_traceback(line):
                if self._shown == len(self._held):
                    self._held_since = time.monotonic()
                self._held.append(line)
            else:
                self._log.write(line)
                self._log.flush()

    def show_held(self, seconds: float = 0) -> bool:
        """Write what has been held for this long. Returns whether it had a traceback's start."""
        with self._lock:
            lines = self._held[self._shown :]
            if not lines or time.monotonic() - self._held_since < seconds:
                return False
            self._shown = len(self._held)
            self._log.writelines(lines)
            self._log.flush()
        return any(_TRACEBACK in line for line in lines)

    def _belongs_to_traceback(self, line: str) -> bool:
        if _TRACEBACK in line:
            self._in_traceback = True
        elif line.startswith(_BETWEEN_TRACEBACKS):
            self._chained = True
        elif self._in_traceback and line.strip() and not line[0].isspace():
            if self._chained and self._causes:
                self._causes.pop()
            self._causes.append(line.strip())
            self._in_traceback = self._chained = False
        elif not self._in_traceback:
            return bool(self._causes) and (not line.strip() or bool(_AFTERMATH.search(line)))
        return True

    def ready(self) -> None:
        """The server survived whatever was held. Say so in a line each, and hold no more."""
        with self._lock:
            self._starting, self._shown = False, len(self._held)
        for cause in self._causes:
            write_line(f"sgl-eagle: SGLang started in spite of: {cause}", self._log)

    def failure(self) -> str | None:
        """The first exception of a failed start, and where its traceback was saved."""
        if not self._causes:
            return None
        self._shown = len(self._held)
        with tempfile.NamedTemporaryFile(
            "w", prefix="sgl-eagle-", suffix=".log", delete=False
        ) as file:
            file.writelines(self._held)
        cause = re.sub(r"^(ValueError|RuntimeError|NotImplementedError): ", "", self._causes[0])
        return f"{cause}\n(The traceback is in {file.name}.)"
