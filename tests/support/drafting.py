"""Run SGLang's engine once for each job in a JSON file, and keep its drafter's drafts and cache.

As in engines.py, SGLang is imported once and every process is forked from that.
"""

import gc
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.runtime_context import get_parallel
from sglang.srt.server_args import prepare_server_args

from sgl_eagle.kernels import draft_pick, norm_concat, rope_store
from sgl_eagle.runtime.cpu import linear
from sgl_eagle.runtime.speculation.worker import EagleWorker


def record(file):
    """Drafts and caches go by request and length, which the order of arrival cannot change."""
    seen = {"drafts": {}, "caches": {}, "launched": set(), "kv_only_rounds": 0}
    forward, verify = EagleWorker.forward_batch_generation, EagleWorker.verify

    for module in (draft_pick, norm_concat, rope_store):
        name = module.KERNEL.name
        kernel = getattr(module, f"{name}_kernel")
        kernel.add_pre_run_hook(lambda *_, name=name, **__: seen["launched"].add(name))

    def verified(worker, batch, *args, **kwargs):
        trees = batch.spec_info.draft_token.view(len(batch.reqs), -1).tolist()
        for request, length, tree in zip(batch.reqs, batch.seq_lens.tolist(), trees, strict=True):
            if len(tree) > 1:
                seen["drafts"][request.rid, length] = tree
        return verify(worker, batch, *args, **kwargs)

    def observed(worker, batch, *args, **kwargs):
        if not seen["caches"]:
            seen["launched"].clear()  # The check at start launches every kernel.
        decodes = batch.forward_mode.is_decode()
        result = forward(worker, batch, *args, **kwargs)
        runner = worker.draft_worker.draft_runner
        keys, values = runner.token_to_kv_pool.get_kv_buffer(0)
        for row, request in enumerate(batch.reqs):
            length = int(result.new_seq_lens[row])
            slots = runner.req_to_token_pool.req_to_token[batch.req_pool_indices[row], :length]
            seen["caches"][request.rid, length] = [keys[slots], values[slots]]
        seen["kv_only_rounds"] += decodes and worker.draft_worker.kv_only
        if get_parallel().tp_rank == 0:
            torch.save(seen | {"launched": sorted(seen["launched"])}, file)
        return result

    EagleWorker.forward_batch_generation, EagleWorker.verify = observed, verified


def run(job):
    os.environ.update(job["environment"])
    if not job["packed"]:
        linear.pack_linear_layers = lambda *_: None  # The weights stay as they are on a GPU.
    record(job["seen"])
    engine = Engine(server_args=prepare_server_args(job["arguments"]))
    try:
        Path(job["replies"]).write_text(json.dumps(engine.generate(**job["request"])))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    runpy.run_path(Path(__file__).with_name("interpreter.py"))["patch_language_once_per_launch"]()
    gc.freeze()
    for job in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.Process(target=run, args=(job,))
        process.start()
        process.join()
