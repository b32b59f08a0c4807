"""Write the built-in drafter with random weights, to measure what a useless drafter costs.

python benchmarks/scripts/random_drafter.py FOLDER
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file

from sgl_eagle.checkpoint.builtin import builtin_drafter
from sgl_eagle.checkpoint.writer import WEIGHTS, write_checkpoint
from sgl_eagle.common.models import Model, read_config
from sgl_eagle.launch.options import DEFAULT_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    trained = builtin_drafter(Model(DEFAULT_MODEL).fetch())
    tensors = load_file(trained / WEIGHTS)
    torch.manual_seed(0)
    for tensor in tensors.values():
        if tensor.dim() == 2:
            tensor.normal_(std=0.02)
    write_checkpoint(folder, read_config(trained), tensors)


if __name__ == "__main__":
    main()
