"""The target's server, as the drafter commands run it: private, and with a quiet log."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from sgl_eagle.client.http import Client
from sgl_eagle.launch.options import Options
from sgl_eagle.launch.preflight import free_port
from sgl_eagle.launch.prepare import prepare


@contextlib.contextmanager
def serve_target(
    options: Options, *flags: str, environment: Mapping[str, str] | None = None
) -> Iterator[Client]:
    """Serve on a free loopback port, and speculate only if the user gave a drafter."""
    rest = ("--log-level=warning", *options.rest, *flags)
    speculation = options.speculation if options.drafter else "off"
    private = dataclasses.replace(
        options, speculation=speculation, host="127.0.0.1", port=free_port(), rest=rest
    )
    _, server = prepare(private, environment)
    with server:
        server.wait_until_ready()
        yield Client(server.url, options.api_key)
