import runpy
import sys

import torch
from safetensors.torch import load_file

from sgl_eagle.checkpoint.builtin import SHIPPED, builtin_drafter
from sgl_eagle.checkpoint.writer import write_checkpoint
from sgl_eagle.common.models import Model, read_config
from sgl_eagle.launch.options import DEFAULT_MODEL


def test_it_ships_in_15_mb():
    assert 0 < sum(file.stat().st_size for file in SHIPPED.iterdir()) <= 15 * 10**6


def test_its_head_is_cut_from_the_target_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SGL_EAGLE_CACHE", str(tmp_path))
    target = Model(DEFAULT_MODEL).fetch()
    weights = builtin_drafter(target) / "model.safetensors"
    tensors, written = load_file(weights), weights.stat().st_mtime_ns
    embedding = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    token_ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
    assert torch.equal(tensors["lm_head.weight"], embedding[token_ids])
    assert (builtin_drafter(target) / "model.safetensors").stat().st_mtime_ns == written

    size = weights.stat().st_size
    weights.write_bytes(b"damaged")
    assert (builtin_drafter(target) / "model.safetensors").stat().st_size == size


def test_the_released_command_ships_a_drafter_without_its_head(tmp_path, monkeypatch):
    shipped, target, trained = (tmp_path / name for name in ("shipped", "target", "trained"))
    head = torch.arange(20.0).view(5, 4)
    tensors = {"d2t": torch.tensor([1, 2]), "lm_head.weight": head[[1, 3]], "fc.weight": -head}
    write_checkpoint(target, {"vocab_size": 5}, {"lm_head.weight": head})
    write_checkpoint(trained, {"vocab_size": 5}, tensors)
    monkeypatch.setenv("SGL_EAGLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("sgl_eagle.checkpoint.builtin.SHIPPED", shipped)
    monkeypatch.setattr(sys, "argv", ["builtin", str(trained)])

    runpy.run_module("sgl_eagle.drafter.builtin", run_name="__main__")
    assert load_file(shipped / "model.safetensors").keys() == {"d2t", "fc.weight"}
    assert read_config(shipped).keys() == {"vocab_size", "head_sha256"}
    torch.testing.assert_close(load_file(builtin_drafter(target) / "model.safetensors"), tensors)
