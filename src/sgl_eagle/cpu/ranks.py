"""How the ranks of a CPU server share one machine."""

import os
import tempfile
from pathlib import Path

import torch
from sglang.srt.runtime_context import get_parallel


def share_cores() -> None:
    """Give each rank on this machine an equal share of the threads, unless the user set them."""
    parallel = get_parallel()
    ranks = parallel.dp_size * parallel.tp_size * parallel.pp_size // parallel.nnodes
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // max(1, ranks)))


def private_rendezvous(address: str) -> str:
    """Ranks on one machine meet in a file and talk over loopback.

    torch's TCP store listens on every interface, whatever address it is given.
    """
    if get_parallel().nnodes > 1 or not address.startswith("tcp://127.0.0.1:"):
        return address
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # The ranks share a parent. Its start time tells it from an earlier process with the same id.
    parent = os.getppid()
    started = Path(f"/proc/{parent}/stat").read_text().rpartition(")")[2].split()[19]
    name = f"sgl-eagle-{parent}-{started}-{address.rpartition(':')[2]}"
    return (Path(tempfile.gettempdir()) / name).as_uri()
