"""How the ranks of a CPU server share one machine."""

import gc
import multiprocessing
import os
import socket

import torch
from sglang.srt.runtime_context import get_parallel

_stores: list[torch.distributed.TCPStore] = []


def fork_if_safe(replicas: int) -> None:
    """Fork SGLang's subprocesses, if `serve` has promised that no thread pool is running.

    Data-parallel replicas are started from threads, where a fork is not safe.
    """
    if os.environ.get("SGL_EAGLE_FORK") == "1" and replicas == 1:
        gc.freeze()  # A collection would write to the pages that the processes share.
        multiprocessing.set_start_method("fork", force=True)


def init_rank(rendezvous_address: str) -> None:
    """Runs in each rank before it joins the process group, in place of SGLang's NUMA binding."""
    _share_cores()
    _listen_on_loopback_only(rendezvous_address)


def _share_cores() -> None:
    """Give each rank on this machine an equal share of the threads, unless the user set them."""
    parallel = get_parallel()
    ranks = parallel.dp_size * parallel.tp_size * parallel.pp_size // parallel.nnodes
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // max(1, ranks)))


def _listen_on_loopback_only(address: str) -> None:
    """Ranks that meet at the loopback address listen on no other.

    torch's store listens on every interface, whatever address it is given. But it joins a store
    that this process already has on that port.
    """
    if not address.startswith("tcp://127.0.0.1:"):
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    parallel = get_parallel()
    if parallel.tp_rank == 0 and parallel.pp_rank == 0:
        host, port = "127.0.0.1", int(address.rpartition(":")[2])
        listener = socket.create_server((host, port)).detach()
        _stores.append(
            torch.distributed.TCPStore(
                host, port, is_master=True, multi_tenant=True, master_listen_fd=listener
            )
        )
