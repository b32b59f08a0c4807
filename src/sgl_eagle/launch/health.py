"""Ask our own server how it is.

`python -m sgl_eagle.launch.health [PID]` is a container's health check. It finds the address in
the command line of the `sgl-eagle serve` that is PID (by default 1) or runs under it.
"""

import contextlib
import http.client
import os
import ssl
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil

from sgl_eagle.launch.options import Options, parse_options


def health_seconds() -> int:
    """A little longer than SGLang's /health waits for the scheduler before it reports a failure."""
    return int(os.environ.get("SGLANG_HEALTH_CHECK_TIMEOUT", 20)) + 5


def local_url(options: Options, port: int | None = None) -> str:
    host = options.host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port or options.port}"


def http_status(url: str, timeout: float) -> int | None:
    # This is our own server: no proxy, and its certificate need not name the loopback address.
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=ssl._create_unverified_context()),
    )
    try:
        with opener.open(url, timeout=timeout) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code
    except (OSError, http.client.HTTPException):
        return None


def _serving(root: psutil.Process) -> Options | None:
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if [Path(word).name for word in words[1:3]] == ["sgl-eagle", "serve"]:
                # The server's --config may be a relative path. Its folder may be closed to us, or
                # in another mount namespace, and that must not decide the verdict.
                with contextlib.suppress(OSError):
                    os.chdir(f"/proc/{process.pid}/cwd")
                return parse_options(words[3:])
    return None


def main(pid: str = "1") -> int:
    if (options := _serving(psutil.Process(int(pid)))) is None:
        print("no `sgl-eagle serve` runs here, so there is nothing to check")
        return 0
    url = f"{local_url(options)}/health"
    status = http_status(url, health_seconds())
    print(f"{url}: {status or 'no answer'}")
    return 0 if status == 200 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
