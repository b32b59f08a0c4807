"""The fused lookup, norms and concatenation against torch."""

import pytest
import torch

from sgl_eagle.kernels.norm_concat import KERNEL, norm_concat_reference
from sgl_eagle.kernels.support.kernel import Shape

# The interpreter cuts off a bfloat16's last bit where a GPU rounds it.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_agrees(run_probe, *arguments):
    (found, after), (expected, _) = run_probe("run_with_reference", "norm_concat", arguments)
    torch.testing.assert_close(found, expected, rtol=TOLERANCES[found.dtype], atol=1e-6)
    torch.testing.assert_close(after[2:], arguments[2:], rtol=0, atol=0)
    return found


def test_the_reference_on_numbers_worked_by_hand():
    embedding, state = torch.tensor([[9.0, 9.0], [1.0, -7.0]]), torch.tensor([[2.0, 2.0]])
    parts = (embedding, torch.tensor([5.0, 10.0]), state, torch.tensor([1.0, 3.0]))
    joined = norm_concat_reference(torch.tensor([1]), 0.0, *parts)
    torch.testing.assert_close(joined, torch.tensor([[1.0, -14.0, 1.0, 3.0]]))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("rows", "parts", "width"), [(0, 2, 8), (1, 1, 1), (5, 2, 37), (2, 3, 7168)]
)
def test_the_chunks_of_a_row(run_probe, dtype, rows, parts, width):
    torch.manual_seed(width)
    layers = (300 * torch.randn(rows, parts * width + 3)).to(dtype)  # Squares overflow a float16.
    layers[:1, :width] = 0
    chunks = layers[:, : parts * width].chunk(parts, dim=1)
    pairs = [tensor for chunk in chunks for tensor in (chunk, torch.randn(width).to(dtype))]
    assert assert_agrees(run_probe, None, 1e-5, *pairs).shape == (rows, parts * width)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_lookup_in_a_full_vocabulary(run_probe, dtype):
    torch.manual_seed(0)
    token_ids = torch.tensor([163_839, 0, 77, 77, 65_536], dtype=dtype)
    parts = (torch.randn(163_840, 9), torch.randn(9), torch.randn(5, 9), torch.randn(9))
    assert_agrees(run_probe, token_ids, 0.1, *parts)


def test_the_example(run_probe):
    arguments = KERNEL.example(Shape("odd", 1001, 333, 100, 3, 20), 3, torch.device("cpu"))
    assert_agrees(run_probe, *arguments)
    assert KERNEL.bytes_moved(*arguments) == 3 * 8 + (3 + 3 + 1) * 200 * 2


def test_parts_of_different_lengths_are_refused():
    with pytest.raises(AssertionError, match="part 1"):
        KERNEL.launch(None, 1e-5, torch.ones(2, 4), torch.ones(4), torch.ones(3, 4), torch.ones(4))
