import torch
from safetensors.torch import load_file

from sgl_eagle.checkpoint.builtin import SHIPPED, builtin_drafter
from sgl_eagle.common.models import Model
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
