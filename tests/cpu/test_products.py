"""Packed weights, in each form that this CPU can run."""

import pytest
import torch
from torch.nn import functional

from sgl_eagle.cpu.products import multiply, pack


@pytest.mark.parametrize("rows", [0, 1, 4, 17, 48])
@pytest.mark.parametrize("form", ["exact", "float16", "bfloat16"])
def test_a_product_equals_the_plain_one(monkeypatch, form, rows):
    if form == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: form == "bfloat16")
    torch.manual_seed(rows)
    weight, bias = torch.randn(701, 399) / 20, torch.randn(701)
    x = torch.randn(rows, 400)[:, 1:]
    product = multiply(x, pack(weight, narrow=form != "exact"), bias)
    error = {"exact": 1e-5, "float16": 2e-3, "bfloat16": 3e-2}[form]
    torch.testing.assert_close(product, functional.linear(x, weight, bias), atol=error, rtol=0)


def test_float16_weights_take_inputs_beyond_float16s_range(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    x = torch.full((2, 512), 1e6)
    assert multiply(x, pack(torch.eye(512), narrow=True)).equal(x)
