"""The target's server, as the drafter commands run it: private, and with a quiet log."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from sgl_eagle.client.http import Client
from sgl_eagle.common.models import Model
from sgl_eagle.launch.options import DEFAULT_MODEL, Options
from sgl_eagle.launch.preflight import free_port
from sgl_eagle.launch.prepare import prepare


def target_model(options: Options) -> Model:
    return Model(options.model or DEFAULT_MODEL, "model", options.revision, options.download_dir)


@contextlib.contextmanager
def serve_target(
    options: Options, *flags: str, environment: Mapping[str, str] | None = None
) -> Iterator[Client]:
    """It speculates only with a drafter that was given."""
    rest = ("--log-level=warning", *options.rest, *flags)
    speculation = options.speculation if options.drafter else "off"
    private = dataclasses.replace(
        options, speculation=speculation, host="127.0.0.1", port=free_port(), rest=rest
    )
    _, server = prepare(private, environment)
    with server:
        server.wait_until_ready()
        yield Client(server.url, options.api_key)
