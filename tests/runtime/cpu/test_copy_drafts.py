"""The CPU's copy drafts, against the rule in plain Python."""

import dataclasses

import pytest
import torch

from sgl_eagle.kernels.copy_drafts import KERNEL
from sgl_eagle.kernels.support.agreement import find_fault
from sgl_eagle.kernels.support.catalog import SHAPES
from sgl_eagle.runtime.cpu.graphs.capture import CpuGraph
from sgl_eagle.runtime.cpu.graphs.pool import GraphMemoryPool
from sgl_eagle.runtime.cpu.kernels.copy_drafts import copy_drafts
from support.copy_cases import FAR_ROW_REPORT, expected_outputs, random_batch, report_from_a_far_row


def test_the_kernel_follows_the_rule():
    for seed in range(200):
        arguments = random_batch(seed)
        expected = expected_outputs(*arguments)
        assert [each.tolist() for each in copy_drafts(*arguments)] == expected, seed


def test_it_passes_the_check_at_start():
    kernel = dataclasses.replace(KERNEL, launch=copy_drafts)
    assert find_fault(kernel, SHAPES[0], torch.device("cpu")) is None


@pytest.mark.full
def test_offsets_do_not_overflow():
    assert report_from_a_far_row(copy_drafts, "cpu") == FAR_ROW_REPORT


def test_a_graph_follows_changed_contents():
    buffers, *batches = (random_batch(seed, width=300, depth=7, max_steps=3) for seed in range(9))
    # An embedding lookup would fail during capture if the drafts were not yet written.
    ids = torch.arange(64)[:, None]
    graph = CpuGraph(lambda: torch.embedding(ids, copy_drafts(*buffers)[0]), GraphMemoryPool())
    for batch in batches:
        for buffer, contents in zip(buffers, batch, strict=True):
            buffer.copy_(contents)
        found = graph.replay()[..., 0], buffers[-1], buffers[0]
        assert [each.tolist() for each in found] == expected_outputs(*batch)
