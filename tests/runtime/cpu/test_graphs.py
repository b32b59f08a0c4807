"""A CPU's graph is as strict as a CUDA graph. Each fault here would be one on a GPU too."""

import random

import pytest
import torch

from sgl_eagle.runtime.cpu.graphs.capture import CpuGraph, HostReadError, leaf
from sgl_eagle.runtime.cpu.graphs.pool import GraphMemoryPool
from sgl_eagle.runtime.cpu.kernels import rowwise
from sgl_eagle.runtime.cpu.packing import PackedWeight


def test_python_is_not_run_again():
    x, calls = torch.ones(3), []
    graph = CpuGraph(lambda: calls.append(1) or x + 1, GraphMemoryPool())
    x.fill_(5)
    assert graph.replay().tolist() == [6, 6, 6]
    assert calls == [1]


def test_a_number_a_branch_and_an_address_stay_as_they_were_captured():
    state = {"scale": 2, "negate": False, "x": torch.ones(2), "weight": torch.ones(2)}

    def step():
        y = state["x"] * state["scale"] * state["weight"]
        return -y if state["negate"] else y

    graph = CpuGraph(step, GraphMemoryPool())
    state.update(scale=7, negate=True, x=torch.zeros(2))
    state["weight"].data = torch.zeros(2)
    assert step().tolist() == [0, 0]
    assert graph.replay().tolist() == [2, 2]


HOST_READS = {
    "item": lambda x: x[0].item(),
    "int": lambda x: int(x.sum()),
    "if": lambda x: x if x.any() else -x,
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "array": lambda x: x.__array__(),
    "cpu": lambda x: x.cpu(),
    "slice": lambda x: x[: x[1]],
    "equal": lambda x: x.equal(x + 1),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "masked write": lambda x: x.index_put_((x > 0,), x[1:].clone()),
    "unique": lambda x: x.unique(),
    "repeat": lambda x: x.repeat_interleave(x),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", HOST_READS)
def test_a_host_read_is_an_error_but_not_in_a_leaf(name, mode):
    x, read = torch.arange(4), HOST_READS[name]
    with mode():
        with pytest.raises(HostReadError, match="reads a tensor on the host"):
            CpuGraph(lambda: read(x), GraphMemoryPool())
        graph = CpuGraph(lambda: leaf(lambda x: (read(x), x * 2)[1])(x), GraphMemoryPool())
        assert graph.replay().tolist() == [0, 2, 4, 6]


def test_a_leaf_is_called_at_each_replay_with_the_current_values():
    x, seen = torch.arange(3.0), []

    @leaf
    def head(values, count):
        seen.append(int(count))
        return values[: int(count)].sum()

    count = torch.tensor(1)
    graph = CpuGraph(lambda: head(x + 1, count) * 10, GraphMemoryPool())
    count.fill_(3)
    assert (graph.replay().item(), seen) == (60, [1, 3])


def test_a_replay_rewrites_the_same_output_and_restarts_from_the_same_constants():
    x = torch.ones(2)
    graph = CpuGraph(
        lambda: torch.tensor([1.0, 2.0]).add_(x) + torch.zeros(2).add_(1), GraphMemoryPool()
    )
    first = graph.replay()
    x.fill_(10)
    assert graph.replay() is first
    assert first.tolist() == [12, 13]


def test_graphs_share_their_memory_so_an_output_does_not_outlive_another_replay():
    x, pool = torch.ones(8), GraphMemoryPool()
    early = CpuGraph(lambda: ((x + 1) * 3).sum(), pool)
    late = CpuGraph(lambda: x * 100, pool)
    kept = late.replay()
    assert early.replay().item() == 48
    assert kept.tolist() != [100] * 8


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_replays_as_it_runs(seed, mode):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    packed, weight = PackedWeight(torch.randn(16, 16) / 4), torch.rand(16)
    order = torch.randperm(16)
    operations = [
        lambda a, b: a + b,
        lambda a, b: a.T,
        lambda a, b: a.T.reshape(-1).view(16, 16),
        lambda a, b: a.clone().mul_(b).clamp_(-3, 3),
        lambda a, b: a.neg_(),
        lambda a, b: a[order],
        lambda a, b: a[order - 16],
        lambda a, b: torch.embedding(a, order),
        lambda a, b: torch.cat([a[:, :3], b[:, 3:]], -1),
        lambda a, b: torch.empty(16, 20)[:, 2:18].copy_(a),
        lambda a, b: torch.empty(16, 16).copy_(a[0]),
        lambda a, b: a.sort().values,
        lambda a, b: torch.cat([a[:5], b[5:]]),
        lambda a, b: torch.add(a, b, out=torch.empty(16, 16)),
        lambda a, b: a.double().to(torch.float32),
        lambda a, b: a.clone().unsqueeze_(0)[0],
        lambda a, b: packed(a),
        lambda a, b: rowwise.add_rms_norm(a.contiguous(), b.contiguous(), weight, 1e-5)[0],
        leaf(lambda a, b: b * (1 if a.sum() > 0 else 2)),
    ]
    program = [(rng.choice(operations), *rng.choices(range(3), k=3)) for _ in range(30)]
    inputs = torch.randn(3, 16, 16)

    def run():
        live = [*inputs.clone()]
        for operation, a, b, result in program:
            live[result] = operation(live[a], live[b])
        return live

    with mode():
        graph = CpuGraph(run, GraphMemoryPool())
        for _ in range(2):
            inputs.normal_()
            torch.testing.assert_close(graph.replay(), run(), atol=0, rtol=0)
