"""`drafter extract`: a corpus's hidden states, from the same code that will serve the target."""

import asyncio
import dataclasses
import shutil
from pathlib import Path

from safetensors.torch import load

from sgl_eagle.client import Client, for_each
from sgl_eagle.console import progress
from sgl_eagle.drafter.capture import SPOOL_VARIABLE, spool_file
from sgl_eagle.drafter.corpus import Sample, read_header, read_samples
from sgl_eagle.drafter.formats import exclusive
from sgl_eagle.drafter.states import StatesWriter, read_entries
from sgl_eagle.drafter.target import serve_target, target_model
from sgl_eagle.errors import SglEagleError
from sgl_eagle.launch.options import Options
from sgl_eagle.models import read_config

CONCURRENCY = 16


def layers_to_capture(depth: int) -> list[int]:
    """A low, a middle and a high layer, each named by its output.

    The first is 1 because only then does SGLang read the ids as outputs for every model family.
    """
    if depth < 5:
        raise SglEagleError(f"EAGLE-3 needs a target of at least 5 layers, and this has {depth}")
    return [1, max(2, depth // 2 - 1), depth - 2]


async def _capture(client: Client, sample: Sample, spool: Path, writer: StatesWriter) -> None:
    name = f"sample-{sample.id}"
    body = {
        "rid": name,
        "input_ids": sample.token_ids,
        "return_hidden_states": True,
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
    }
    try:
        await client.post("/generate", body)
    except SglEagleError as error:
        raise SglEagleError(f"sample {sample.id}: {error}") from None
    file = spool_file(spool, name)
    states = load(file.read_bytes())
    file.unlink()
    for tensor in states.values():
        if len(tensor) != len(sample.token_ids) or not tensor.isfinite().all():
            raise SglEagleError(
                f"sample {sample.id} has {len(sample.token_ids)} tokens, but the server gave "
                f"{int(tensor.isfinite().all(1).sum())} finite rows of hidden states"
            )
    writer.add(sample, states)


def extract(corpus: Path, target: Options, out: Path) -> None:
    """Add to `out` the samples of `corpus` that it lacks."""
    header = read_header(corpus)
    target = dataclasses.replace(target, model=target.model or header.get("model"))
    model = target_model(target)
    config = read_config(model.locate())
    layers = layers_to_capture(config["num_hidden_layers"])
    with exclusive(out):
        out.mkdir(exist_ok=True)
        writer = StatesWriter(out, {"model": model.name, "layers": layers, "corpus": header})
        done = {entry.id for entry in read_entries(out)}
        lengths = {s.id: len(s.token_ids) for s in read_samples(corpus) if s.id not in done}
        if not lengths:
            return
        needed = sum(lengths.values()) * (len(layers) + 1) * config["hidden_size"] * 2
        if needed > (free := shutil.disk_usage(out).free):
            raise SglEagleError(
                f"the hidden states take {needed / 1e9:.1f} GB, "
                f"and {out} has {free / 1e9:.1f} GB free"
            )
        spool = out.absolute() / ".spool"
        spool.mkdir(exist_ok=True)

        async def fill(client: Client) -> None:
            with progress("extract", sum(lengths.values()), unit="token") as bar:

                async def add(sample: Sample) -> None:
                    await _capture(client, sample, spool, writer)
                    bar.update(len(sample.token_ids))

                async with client:
                    missing = (s for s in read_samples(corpus) if lengths.pop(s.id, None))
                    await for_each(missing, add, CONCURRENCY)

        flags = (
            "--speculative-algorithm=EAGLE3",
            "--enable-return-aux-hidden-states",
            "--return-aux-hidden-state-layer-ids",
            *map(str, layers),
            # Under overlap, the next step can overwrite the states before they are copied.
            "--disable-overlap-schedule",
        )
        try:
            with serve_target(target, *flags, environment={SPOOL_VARIABLE: str(spool)}) as client:
                asyncio.run(fill(client))
        finally:
            writer.flush()
            shutil.rmtree(spool)
