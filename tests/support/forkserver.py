"""Start servers by forking a process that has already imported SGLang.

Imports take 12 of the 15 seconds that a tiny model's server needs to start. `ForkingPopen` forks a
Python command where `Popen` would exec it, and the command then runs its real code, as a child of
its caller, with its own environment and files. A command is exec'd as usual unless its environment
is the one that the imports saw, but for variables that no import reads.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

from setproctitle import setproctitle

from sgl_eagle.launch.hardware import Hardware
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.plan import make_plan

CPU_ENVIRONMENT = make_plan(parse_options([]), Hardware()).environment
# Any variable that the fork server lacks asks for a real start. This one has no other effect.
COLD = {"COLD_START": "1"}

_PRELOADED = (
    "sglang.srt.server_args",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.entrypoints.openai.serving_responses",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.speculative.eagle_worker_v2",
    "sglang.srt.models.llama_eagle3",
    "sgl_eagle.runtime.cpu.attention",
    "sgl_eagle.runtime.cpu.layers",
    "sgl_eagle.runtime.cpu.linear",
)
_READ_AFTER_IMPORT = (
    *("PYTHONPATH", "PYTHONSAFEPATH", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "PYTEST_"),
    *("CUDA_VISIBLE_DEVICES", "PROBE_", "SGL_EAGLE_SPOOL", "SGL_EAGLE_DRAFT_NOISE"),
    *("SGL_EAGLE_API_KEY", "SGL_EAGLE_ADMIN_API_KEY", "SGL_EAGLE_METRICS"),
)
_SET_CHILD_SUBREAPER = 36
_MESSAGE_BYTES = 1 << 17


def _python_path(environment):
    return list(filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))


class Preloaded:
    """What the fork server imported, and so which commands a fork can stand in for."""

    def __init__(self, environment):
        self.environment = environment
        self.tree = _python_path(environment)[0]
        self.set_by_imports = {}

    def suits(self, command, environment):
        if self.tree in _python_path(environment):
            suits, unread = command[0] == sys.executable, _READ_AFTER_IMPORT
        else:  # Our own commands import no SGLang, but the servers that they start are forked too.
            ours = Path(command[0]) == Path(sys.executable).with_name("sgl-eagle")
            script = command[0] == sys.executable and Path(command[1]).parent.name == "scripts"
            suits, unread = ours or script, (*_READ_AFTER_IMPORT, *CPU_ENVIRONMENT)
        different = {name for name, _ in environment.items() ^ self.environment.items()}
        return suits and all(name.startswith(unread) for name in different)

    def spawn(self, job, files):
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := os.fork():
            return pid
        status = 1
        try:
            self._become(job, files)
            status = _run(job["command"])
            threading._shutdown()
            sys.stdout.flush()
        finally:
            os._exit(status)

    def _become(self, job, files):
        gc.freeze()  # Inherited garbage would close descriptors whose numbers are in new use.
        if job["session"]:
            os.setsid()
        for number, file in enumerate(files):
            os.dup2(file, number)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        os.chdir(job["cwd"])
        setproctitle(" ".join(job["command"]))  # It needs the environment that the exec left.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        path, inherited = _python_path(job["environment"]), _python_path(os.environ)
        os.environ.clear()
        os.environ.update(job["environment"], **(self.set_by_imports if self.tree in path else {}))
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in inherited)]
        for folder in path:
            if (hooks := Path(folder, "sitecustomize.py")).exists():
                names = {"__name__": "sitecustomize", "__file__": str(hooks)}
                exec(compile(hooks.read_text(), hooks, "exec"), names)


def _run(command):
    """The exit status of a Python script, or of `python -m MODULE`."""
    words = command[1:] if command[0] == sys.executable else command
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        elif words[0] == "-c":
            sys.argv = ["-c", *words[2:]]
            exec(words[1], {"__name__": "__main__"})
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


class ForkServer(Preloaded):
    """The tests' end. The fork server starts with its first job, and ends with this process."""

    _socket = None

    def __init__(self, environment):
        super().__init__(environment)
        self._lock = threading.Lock()

    def spawn(self, job, files):
        with self._lock, _adopting_orphans():
            if self._socket is None:
                self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    command = [sys.executable, __file__]
                    self._process = _Popen(command, env=self.environment, stdin=theirs)
            socket.send_fds(self._socket, [json.dumps(job).encode()], files)
            pid = int(self._socket.recv(32))
            self._socket.recv(32)  # The process in between has ended, so the new one is our child.
            return pid


@contextlib.contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


_Popen = subprocess.Popen


class ForkingPopen(_Popen):
    preloaded = None

    def _execute_child(self, *arguments):
        command, cwd, environment = [*map(str, arguments[0])], arguments[5], arguments[6]
        environment = dict(os.environ if environment is None else environment)
        if not self.preloaded.suits(command, environment):
            return super()._execute_child(*arguments)
        pipes, session = arguments[10:16], arguments[21]
        files = [pipes[place] if pipes[place] != -1 else n for n, place in enumerate((0, 3, 5))]
        job = {"command": command, "environment": environment, "session": session}
        self.pid = self.preloaded.spawn(job | {"cwd": str(cwd or Path.cwd())}, files)
        self._child_created = True
        self._close_pipe_fds(*pipes)


def _serve():
    tests = socket.socket(fileno=os.dup(0))
    preloaded = Preloaded(dict(os.environ))
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(module)
    preloaded.set_by_imports = dict(os.environ.items() - preloaded.environment.items())
    ForkingPopen.preloaded, subprocess.Popen = preloaded, ForkingPopen
    gc.freeze()
    gc.enable()
    while True:
        job, files, _, _ = socket.recv_fds(tests, _MESSAGE_BYTES, 3)
        if not job:
            os._exit(0)
        if not (between := os.fork()):
            tests.send(b"%d" % preloaded.spawn(json.loads(job), files))
            os._exit(0)
        os.waitpid(between, 0)
        tests.send(b"adopted")
        for file in files:
            os.close(file)


if __name__ == "__main__":
    _serve()
