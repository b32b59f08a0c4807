"""Run SGLang's engine once for each job in a JSON file, and keep what its drafter computed.

Importing SGLang is most of a start, so it is imported once and every process is forked from that.
"""

import gc
import json
import multiprocessing
import sys
from pathlib import Path

import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.models.kimi_k25_eagle3 import Eagle3DeepseekV2ForCausalLM
from sglang.srt.models.llama_eagle3 import LlamaForCausalLMEagle3
from sglang.srt.server_args import prepare_server_args

import sgl_eagle.runtime.speculation.worker  # noqa: F401


def record(drafter, file):
    forward, passes = drafter.forward, []

    def observed(model, input_ids, positions, forward_batch, *args, **kwargs):
        states = forward_batch.spec_info.hidden_states.clone()
        result = forward(model, input_ids, positions, forward_batch, *args, **kwargs)
        kv_only = getattr(forward_batch.spec_info, "kv_only", False)
        logits = None if kv_only else result.next_token_logits[-1].clone()
        passes.append({"states": states, "logits": logits})
        torch.save(passes, file)
        return result

    drafter.forward = observed


def run(job):
    for drafter in (LlamaForCausalLMEagle3, Eagle3DeepseekV2ForCausalLM):
        record(drafter, job["passes"])
    engine = Engine(server_args=prepare_server_args(job["arguments"]))
    try:
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        reply = engine.generate(input_ids=job["prompt"], sampling_params=sampling)
        Path(job["reply"]).write_text(json.dumps(reply))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    gc.freeze()  # Or each of SGLang's many collections would walk all that was imported.
    for job in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.Process(target=run, args=(job,))
        process.start()
        process.join()
