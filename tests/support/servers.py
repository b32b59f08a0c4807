"""Real servers, started as a user starts them."""

import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from sgl_eagle.launch.hardware import detect_hardware
from sgl_eagle.launch.preflight import free_port
from support import older

COMMAND = str(Path(sys.executable).with_name("sgl-eagle"))
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
# Only a server that asks for GPUs sees any.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "PYTHONSAFEPATH": "1", "PYTHONDONTWRITEBYTECODE": ""}

# CUDA serves float32 too, so that one set of tolerances holds against transformers. Of SGLang's
# kernels, that takes Triton's attention without plain TF32, and torch's norms and RoPE.
CUDA_ENVIRONMENT = {"SGLANG_FORCE_FUSED_OP_BACKEND": "torch", "TRITON_F32_DEFAULT": "tf32x3"}
CUDA_FLAGS = (
    "--dtype=float32",
    "--attention-backend=triton",
    "--max-total-tokens=32768",  # Several servers share a GPU.
    "--cuda-graph-max-bs-prefill=64",
)

# The tests keep torch to one thread. A server with this takes its share of all cores.
ALL_CORES = {"OMP_NUM_THREADS": None}

# A server with this checks each lookup of a copy, and verifies as wide as it may.
AUDITED = {"PYTHONPATH": str(Path(__file__).with_name("lookups"))}

# For a test that counts the drafter's rounds, which copies would change as the server learns.
DRAFTER_ALONE = ("--speculation=on", "--copy-drafts=off")
OVERLAP = "--cpu-overlap-schedule"  # A GPU has it anyway.
# Few graphs start sooner, and leave most batches padded and the largest without one.
GRAPHS = ("--cuda-graph-bs-decode", 1, 4, 8)


def environment(extra=None):
    """A value of None in `extra` unsets that variable."""
    variables = {**os.environ, **ENVIRONMENT, **(extra or {})}
    return {name: value for name, value in variables.items() if value is not None}


def cuda_environment(extra=None):
    visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    return environment({**CUDA_ENVIRONMENT, **visible, **(extra or {})})


def has_gpus(count):
    hardware = detect_hardware()
    return hardware.cuda_packages and len(hardware.gpus) >= count


def sgl_eagle(*arguments, env=None):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, timeout=600
    )


class Live:
    def __init__(self, process, port, log, on_cuda=False):
        self.process = process
        self.on_cuda = on_cuda
        self.url = f"http://127.0.0.1:{port}"
        self._log = log
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers["Connection"] = "close"

    @property
    def log(self):
        return self._log.read_text()

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def listening(self):
        sockets = [each for process in self.processes() for each in process.net_connections()]
        return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}

    def wait_for(self, text):
        deadline = time.monotonic() + 600
        while text not in self.log:
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-6000:]
            time.sleep(0.2)

    def post(self, route, body=None, **options):
        return self.http.post(self.url + route, json=body, timeout=600, **options)

    def info(self):
        return self.http.get(self.url + "/server_info", timeout=60).json()

    @property
    def is_older(self):
        return self.info()["version"] == older.VERSION

    def speculation(self):
        return self.info()["internal_states"][0]["speculation"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get(self.url + "/metrics").text)
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def flush(self):
        assert self.post("/flush_cache?timeout=60").ok

    def generate(self, ids, tokens, extra=None, **sampling):
        """One reply for a prompt, or a list for a list of prompts."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, **sampling}
        reply = self.post(
            "/generate", {"input_ids": ids, "sampling_params": sampling, **(extra or {})}
        )
        assert reply.ok, reply.text
        return reply.json()

    def stream(self, ids, tokens, extra=None, **sampling):
        """The reply so far, after each step."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, **sampling}
        body = {"input_ids": ids, "sampling_params": sampling, "stream": True, **(extra or {})}
        with self.post("/generate", body, stream=True) as reply:
            for line in reply.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])


def at_once(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def accepted(replies):
    return sum(reply["meta_info"].get("spec_num_correct_drafts", 0) for reply in replies)


def survivors(processes):
    """Those still running after a generous wait."""
    deadline = time.monotonic() + 60
    while True:
        left = []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                left += [process] * (process.is_running() and process.status() != "zombie")
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.1)


@contextlib.contextmanager
def launch(folder, command, env=None, ready="sgl-eagle is ready", gpus=0):
    """On CUDA if the machine has this many `gpus`. With 0, on the CPU of any machine."""
    port, on_cuda = free_port(), gpus > 0 and has_gpus(gpus)
    if on_cuda:
        given = {str(word).partition("=")[0] for word in command}
        command = [*command, *(f for f in CUDA_FLAGS if f.partition("=")[0] not in given)]
    log = folder / f"server-{port}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            env=cuda_environment(env) if on_cuda else environment(env),
            stdout=file,
            stderr=subprocess.STDOUT,
            cwd=folder,
            start_new_session=True,
        )
    live = Live(process, port, log, on_cuda)
    try:
        live.wait_for(ready)
        yield live
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in live.processes() if process.poll() is None else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def serve(folder, *flags, command=COMMAND, gpus=1, **options):
    return launch(folder, [command, "serve", *flags, *GRAPHS], gpus=gpus, **options)
