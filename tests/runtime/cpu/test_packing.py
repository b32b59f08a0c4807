"""GEMMs with packed weights, in each form that this CPU can run."""

import random

import pytest
import torch
from torch.nn import functional

from sgl_eagle.runtime.cpu.packing import PackedWeight, packable

STORED = {"rounded": torch.bfloat16, "int8": torch.int8}


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 17, 48, 400])
@pytest.mark.parametrize("form", ["exact", "rounded", "int8", "bfloat16"])
def test_a_gemm_equals_the_plain_one(form, rows):
    torch.manual_seed(rows)
    weight, bias = torch.randn(701, 399) / 20, torch.randn(701)
    x = torch.randn(rows, 400)[:, 1:]
    expected = functional.linear(x, weight, bias)
    if form == "bfloat16":
        weight, bias, x = weight.bfloat16(), bias.bfloat16(), x.bfloat16()
        if not packable(weight):
            pytest.skip("oneDNN has no bfloat16 on this CPU")
    packed = PackedWeight(weight, STORED.get(form, torch.float32))
    error = {"exact": 1e-5, "rounded": 1e-2, "int8": 5e-2, "bfloat16": 6e-2}[form]
    torch.testing.assert_close(packed(x, bias).float(), expected, atol=error, rtol=0)
    torch.testing.assert_close(packed(x, first=131), packed(x)[:, 131:], atol=0, rtol=0)
    assert packed(x[None]).equal(packed(x)[None])


@pytest.mark.parametrize("stored", STORED.values())
def test_rounded_weights_take_inputs_beyond_float16s_range(stored):
    x = torch.full((2, 512), 1e6)
    torch.testing.assert_close(PackedWeight(torch.eye(512), stored)(x), x)


@pytest.mark.parametrize("seed", range(10))
def test_a_row_has_the_same_bits_in_any_batch(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    weight = torch.randn(rng.randint(1, 200), rng.randint(1, 2000))
    packed, x = PackedWeight(weight), torch.randn(rng.randint(2, 120), weight.shape[1])
    assert packed(x).equal(torch.cat([packed(row[None]) for row in x]))
