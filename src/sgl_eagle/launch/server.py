"""A running server: patched SGLang in a process group of its own, which ends as a whole."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self, TextIO

import psutil

from sgl_eagle.common.console import say
from sgl_eagle.common.errors import ReportedError, SglEagleError, UsageError
from sgl_eagle.launch.health import http_status
from sgl_eagle.launch.output import HOLD_SECONDS, NoticeFilter, StartupFilter
from sgl_eagle.patching.tree import in_use


def entry_command(mode: str, arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "sgl_eagle.runtime.entry", mode, *arguments]


def tree_environment(tree: Path, extra: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    # Without a safe path, a `kernels` folder in the working directory would hide Hugging Face's.
    fixed = {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    # Images often turn bytecode off. The tree is a cache of ours, and would be compiled anew by
    # each process of each start.
    fixed["PYTHONDONTWRITEBYTECODE"] = ""
    return {**extra, **os.environ, **fixed}


def try_flags(
    tree: Path,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    hidden_notices: Sequence[str] = (),
) -> None:
    """Run SGLang's argument parser alone, and pass on its errors and its help."""
    command, variables = entry_command("parse", arguments), tree_environment(tree, environment)
    hides = NoticeFilter(hidden_notices).hides
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, errors="replace") as run:
        assert run.stderr is not None
        sys.stderr.writelines(itertools.filterfalse(hides, run.stderr))
    if run.returncode != 0:
        raise ReportedError(run.returncode)


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed. If its log names no cause, the machine may have run out of memory"
    if status < 0:
        return f"it got {signal.Signals(-status).name}"
    return f"it exited with status {status}"


class Server:
    """A context manager. Entering starts the server; leaving kills what is left of it."""

    def __init__(
        self,
        tree: Path,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        url: str,
        hidden_notices: Sequence[str] = (),
        key_variables: Mapping[str, str] = {},
    ) -> None:
        self.url = url
        self.log: TextIO = sys.stderr
        self._hidden_notices = hidden_notices
        self._tree = tree
        self._arguments = arguments
        self._environment = {**tree_environment(tree, environment), **key_variables}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(in_use(self._tree))
            # In its own session, the terminal's Ctrl-C reaches us alone and prints no tracebacks.
            self._process = stack.enter_context(
                subprocess.Popen(
                    entry_command("serve", self._arguments),
                    env=self._environment,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            )
            self._output = StartupFilter(self.log, self._hidden_notices)
            self._relay = threading.Thread(target=self._relay_output, daemon=True)
            stack.callback(self._show_held, 0)  # A start that is interrupted may have said why.
            stack.callback(self._kill)
            self._relay.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _relay_output(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            # If our own log is gone, keep reading: a full pipe would block the server.
            with contextlib.suppress(OSError, ValueError):
                self._output.feed(line.decode(errors="replace"))

    def _show_held(self, seconds: float) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return self._output.show_held(seconds)
        return False

    def _kill(self) -> None:
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                members += [process] if os.getpgid(process.pid) == self._process.pid else []
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        # A process holds its memory until it is gone, and the next server may need it.
        deadline = time.monotonic() + 30
        while any(map(_alive, members)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._relay.join(5)

    def _is_ready(self) -> bool:
        # A node other than the first has no /ready route, so its 404 means that it is up.
        return http_status(f"{self.url}/ready", 5) in (200, 404)

    def wait_until_ready(self) -> None:
        while (status := self._process.poll()) is None:
            if self._is_ready():
                self._output.ready()
                return
            if self._show_held(HOLD_SECONDS):
                place = "above" if self.log is sys.stderr else f"in {self.log.name}"
                say(
                    f"SGLang printed the traceback {place}, and has neither stopped nor become "
                    "ready. It may be hanging. Ctrl-C stops it."
                )
            time.sleep(0.5)
        self._kill()
        if cause := self._output.failure():
            raise SglEagleError(f"SGLang could not start: {cause}")
        if status == UsageError.exit_code:
            raise ReportedError(status)
        raise SglEagleError(f"SGLang could not start: {_describe_exit(status)}.")

    def wait(self) -> None:
        """Block for as long as the server runs. It has no reason to stop by itself."""
        raise SglEagleError(f"SGLang stopped: {_describe_exit(self._process.wait())}.")

    def drain(self, seconds: float) -> None:
        """Fail the probes, and give the requests in flight this long to finish."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
