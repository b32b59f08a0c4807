"""A server started by `sgl-eagle serve`, and what it says of itself over HTTP."""

import contextlib
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import requests
import torch
from prometheus_client.parser import text_string_to_metric_families
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from sgl_eagle.common.keys import environment_key
from sgl_eagle.launch.preflight import free_port

ON_GPU = torch.cuda.is_available()
GPU_FLAGS = ("--attention-backend=triton", "--sampling-backend=pytorch")
CPU_FLAGS = ("--cpu-overlap-schedule",)
NO_PREFILL_GRAPHS = "--cuda-graph-backend-prefill=disabled"
COMMAND = "import sys; from sgl_eagle.cli.main import main; sys.exit(main())"


def report(**figures: object) -> None:
    """Add to the step's result."""
    print(json.dumps(figures), flush=True)


class BundleServer:
    """Its log goes to standard error, with its name on each line."""

    def __init__(self, name: str, flags: Sequence[object]) -> None:
        self.name = name
        self.log = ""
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        self._http = requests.Session()
        self._http.trust_env = False
        self._http.headers["Connection"] = "close"
        if key := environment_key():
            self._http.headers["Authorization"] = f"Bearer {key}"
        # On a busy machine, the first request for the metrics can get status 503.
        self._http.mount("http://", HTTPAdapter(max_retries=Retry(5, status_forcelist=[503])))
        flags = [*flags, *(GPU_FLAGS if ON_GPU else CPU_FLAGS), f"--port={port}"]
        flags += ["--enable-metrics", "--grammar-backend=none"]
        self._process = subprocess.Popen(
            [sys.executable, "-c", COMMAND, "serve", *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._relay = threading.Thread(target=self._log, args=[self._process.stderr], daemon=True)
        self._relay.start()

    def _log(self, lines: IO[str]) -> None:
        for line in lines:
            self.log += line
            sys.stderr.write(f"[{self.name}] {line}")
            # A traceback's file would stay behind on the GPU machine, so it is copied to the log.
            if saved := re.search(r"The traceback is in (.+)\.\)", line):
                sys.stderr.write(Path(saved[1]).read_text())

    def wait_until_ready(self) -> None:
        assert self._process.stdout is not None
        if not any("is ready" in line for line in self._process.stdout):
            raise RuntimeError(f"the server '{self.name}' did not start: see its lines above")

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._relay.join()

    def generate(self, prompts: list[list[int]], samplings: list[dict[str, Any]]) -> list[Any]:
        """One batch, in which every request runs to its limit."""
        samplings = [{"temperature": 0, "ignore_eos": True, **each} for each in samplings]
        body: dict[str, Any] = {"input_ids": prompts, "sampling_params": samplings}
        reply = self._http.post(f"{self._url}/generate", json=body)
        if not reply.ok:
            raise RuntimeError(f"'{self.name}' gave status {reply.status_code}: {reply.text}")
        return reply.json()

    def state(self) -> dict[str, Any]:
        """The scheduler's settings and counts, with its passes by whether a graph ran them."""
        state = self._http.get(f"{self._url}/server_info").json()["internal_states"][0]
        families = text_string_to_metric_families(self._http.get(f"{self._url}/metrics").text)
        passes = {
            sample.labels["mode"]: int(sample.value)
            for family in families
            for sample in family.samples
            if sample.name == "sglang:cuda_graph_passes_total"
        }
        return {
            "device": state["device"],
            "overlap": not state["disable_overlap_schedule"],
            "passes": passes,
            "speculation": state.get("speculation"),
        }


def path_faults(name: str, state: dict[str, Any]) -> Iterator[str]:
    """How a server strayed from the path that is to be tested."""
    if ON_GPU and state["device"] != "cuda":
        yield f"{name} ran on {state['device']}"
    if not state["overlap"]:
        yield f"{name} ran without the overlap scheduler"
    if state["passes"].get("decode_none") or not state["passes"].get("decode_cuda_graph"):
        yield f"{name} decoded outside its graphs: {state['passes']}"


@contextlib.contextmanager
def serving(**flags: Sequence[object]) -> Iterator[list[BundleServer]]:
    """Start a server for each name, all at once."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(BundleServer(*each))) for each in flags.items()
        ]


def finish(faults: Sequence[str]) -> None:
    report(faults=faults)
    sys.exit("\n".join(faults) or None)
