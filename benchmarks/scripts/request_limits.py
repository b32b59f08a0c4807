"""The time and memory in which requests far too large are refused, with the memory capped.

    python benchmarks/scripts/request_limits.py [MODEL] [FLAGS]

The HTTP server's process may allocate 1 GB more than it holds when ready. Its peak is the rise of
its resident memory during a request, which Linux reports. The time includes the upload.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import requests

from sgl_eagle.common.script import run_script
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.private_server import private_server

MB = 1_000_000
CHAT = "/v1/chat/completions"


def cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    for megabytes in (10, 33, 50):
        text = "some words " * (megabytes * MB // 11)
        turn, name = [{"role": "user", "content": text}], f"{megabytes} MB of text"
        yield name, "/generate", {"text": text}
        yield name, "/v1/completions", {"prompt": text}
        yield name, CHAT, {"messages": turn}
        yield name, "/v1/responses", {"input": text}
        yield name, "/v1/messages", {"messages": turn, "max_tokens": 1}
    yield (
        "33 MB with an emoji",
        CHAT,
        {"messages": [{"role": "user", "content": "🙂" + "a " * 16_500_000}]},
    )
    yield "33 MB of spaces", CHAT, {"messages": [{"role": "user", "content": " " * 33 * MB}]}
    yield "4 million token ids", "/generate", {"input_ids": [30_000] * 4 * MB}
    yield "100,000 messages", CHAT, {"messages": [{"role": "user", "content": "Hi"}] * 100_000}


def http_process(port: int | None) -> psutil.Process:
    family = psutil.Process().children(recursive=True)
    return next(p for p in family if any(c.laddr.port == port for c in p.net_connections()))


def peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def main() -> None:
    options = parse_options([*sys.argv[1:], "--served-model-name=model", "--log-level=error"])
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {options.api_key}"}
    with private_server(options) as url:
        process = http_process(urlsplit(url).port)
        cap = process.memory_info().data + 1000 * MB
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        for name, route, fields in cases():
            body = json.dumps(fields | {"model": "model"}).encode()
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
            before, began = process.memory_info().rss, time.perf_counter()
            reply = requests.post(url + route, data=body, headers=headers, timeout=60)
            seconds, rise = time.perf_counter() - began, (peak_bytes(process) - before) / MB
            print(f"{name:<22}{route:<22}{reply.status_code} {seconds:5.2f} s {rise:5.0f} MB")


if __name__ == "__main__":
    run_script(main)
