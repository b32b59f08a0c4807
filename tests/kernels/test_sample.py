"""The sampler against a float64 oracle that sorts, and the kernel against the reference."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
from scipy import stats
from torch import Tensor

from sgl_eagle.kernels.sample import example_logits, sample, sample_reference
from sgl_eagle.kernels.support.noise import gumbel_reference, noise_key_reference, uniform_reference
from sgl_eagle.kernels.support.sample_torch import draw_by_sorting

ALL = 1 << 30
INF, NAN = math.inf, math.nan
Sampler = Callable[..., Tensor]


class Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = ALL
    top_p: float = 1.0
    min_p: float = 0.0


class Batch(NamedTuple):
    logits: Tensor
    temperatures: Tensor
    top_ks: Tensor
    top_ps: Tensor
    min_ps: Tensor
    seeds: Tensor
    positions: Tensor


MIXED = [
    Settings(),
    Settings(top_k=1),
    Settings(0.6, top_p=0.95),
    Settings(1.5, top_k=3),
    Settings(2.0, top_p=0.3),
    Settings(1.2, min_p=0.2),
    Settings(1.3, top_k=20, top_p=0.7, min_p=0.02),
    Settings(1e-5, top_p=0.9),
]


def make_batch(logits: Tensor, settings: list[Settings]) -> Batch:
    generator = torch.Generator().manual_seed(0)
    return Batch(
        logits,
        torch.tensor([s.temperature for s in settings], dtype=torch.float32),
        torch.tensor([s.top_k for s in settings], dtype=torch.int32),
        torch.tensor([s.top_p for s in settings], dtype=torch.float32),
        torch.tensor([s.min_p for s in settings], dtype=torch.float32),
        torch.randint(-(2**63), 2**63 - 1, (len(settings),), generator=generator),
        torch.randint(2**20, (len(logits),), generator=generator),
    )


def repeat_row(row: list[float], settings: Settings, rows: int) -> Batch:
    return make_batch(torch.tensor([row] * rows, dtype=torch.float32), [settings] * rows)


def mixed_batch(rows_per_request: int, vocab: int, dtype: torch.dtype) -> Batch:
    """Random logits, a tenth of them masked, in rows padded with NaN."""
    generator = torch.Generator().manual_seed(vocab)
    logits = 3 * torch.randn(rows_per_request * len(MIXED), vocab + 5, generator=generator)
    logits[:, 1:][torch.rand(logits[:, 1:].shape, generator=generator) < 0.1] = -INF
    logits[:, vocab:] = NAN
    return make_batch(logits.to(dtype)[:, :vocab], MIXED)


def oracle_probabilities(batch: Batch, row: int) -> Tensor:
    request = row // (len(batch.logits) // len(batch.seeds))
    temperature, top_k, top_p, min_p = (p[request].item() for p in batch[1:5])
    logits, order = batch.logits[row].double().sort(descending=True, stable=True)
    p = (logits / temperature).softmax(0)
    keep = (torch.arange(len(p)) < top_k) & (p >= min_p * p[0])
    if top_p < 1:
        keep &= p.cumsum(0) - p < top_p
    keep[0] = True
    return torch.zeros_like(p).scatter(0, order, p * keep / p[keep].sum())


def noise_of(batch: Batch, row: int) -> Tensor:
    seed = batch.seeds[row // (len(batch.logits) // len(batch.seeds))]
    key = noise_key_reference(seed, batch.positions[row])
    return gumbel_reference(uniform_reference(key, torch.arange(batch.logits.shape[1])).double())


def oracle(batch: Batch) -> list[int]:
    rows = range(len(batch.logits))
    return [int((oracle_probabilities(batch, r).log() + noise_of(batch, r)).argmax()) for r in rows]


def by_sorting(logits, *parameters):
    """What the reference does on a GPU."""
    *settings, seeds = (p.repeat_interleave(len(logits) // max(len(p), 1)) for p in parameters[:5])
    return draw_by_sorting(logits, noise_key_reference(seeds, parameters[5]), *settings)


@pytest.fixture(params=["reference", "sorting", "kernel"])
def sampler(request: pytest.FixtureRequest) -> Sampler:
    if request.param != "kernel":
        return sample_reference if request.param == "reference" else by_sorting
    return partial(request.getfixturevalue("run_probe"), "run_sample")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows_per_request", "vocab"), [(1, 1), (9, 2), (25, 37), (11, 4099)])
def test_reference_equals_oracle(rows_per_request: int, vocab: int, dtype: torch.dtype) -> None:
    batch = mixed_batch(rows_per_request, vocab, dtype)
    before = batch.logits.clone()
    assert sample_reference(*batch).tolist() == by_sorting(*batch).tolist() == oracle(batch)
    assert torch.equal(batch.logits, before)


@pytest.mark.parametrize(
    ("rows_per_request", "vocab", "dtype"),
    [
        (1, 1, torch.float32),
        (3, 37, torch.bfloat16),
        (2, 4099, torch.float16),
        (1, 50_257, torch.float32),
        (1, 163_840, torch.bfloat16),
    ],
    ids=str,
)
def test_kernel_equals_reference(
    run_probe: Callable[..., Any], rows_per_request: int, vocab: int, dtype: torch.dtype
) -> None:
    batch = mixed_batch(rows_per_request, vocab, dtype)
    tokens = run_probe("run_sample", *batch)
    assert tokens.dtype == torch.int64
    assert tokens.tolist() == sample_reference(*batch).tolist() == oracle(batch)


@pytest.mark.parametrize("across", ["seeds", "positions"])
@pytest.mark.parametrize("settings", [Settings(), Settings(0.8, 9, 0.85, 0.05)], ids=["all", "cut"])
def test_distribution(settings: Settings, across: str) -> None:
    rows = 3000
    batch = repeat_row([0.5, 2, -1, 1, 1, -INF, 0, 1.5, -0.5, 0.5, 0.5, -2], settings, rows)
    fields = {"seeds": torch.full((rows,), 7), "positions": torch.full((rows,), 7)}
    batch = batch._replace(**fields | {across: torch.arange(rows)})
    p = oracle_probabilities(batch, 0)
    counts = torch.bincount(sample_reference(*batch), minlength=len(p))
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], rows * p[p > 0]).pvalue > 1e-3


def test_a_row_ignores_its_neighbours(sampler: Sampler) -> None:
    batch = mixed_batch(2, 301, torch.float32)
    together = sampler(*batch)
    for row in range(1, len(together), 2):
        settings = (p[row // 2, None] for p in batch[1:6])
        alone = sampler(batch.logits[row, None], *settings, batch.positions[row, None])
        assert alone == together[row]


@pytest.mark.parametrize(
    ("row", "settings", "support"),
    [
        ([0, 1, 1, 1, 1], Settings(top_k=1), {1}),
        ([0, 1, 1, 1, 1], Settings(top_k=2), {1, 2}),
        ([0, 1, 1, 1, 1], Settings(temperature=0), {1}),
        ([0, 1, 1, 1, 1], Settings(top_p=1e-9), {1}),
        ([0, 1, 1, 1, 1], Settings(top_p=0), {1}),
        ([0, 1, 0.9, 1], Settings(min_p=1), {1, 3}),
        ([0, 0, 0, 0], Settings(top_p=0.5), {0, 1}),
        ([0] * 10, Settings(top_p=0.1), {0}),
        ([-0.0, -0.0, 0.0, 0.0], Settings(top_k=2), {0, 1}),
        ([-3, -1, -2, -4], Settings(10, top_k=2), {1, 2}),
        ([-INF, 0, -INF, 0], Settings(top_k=3), {1, 3}),
        ([-INF, 9, -INF, -9], Settings(temperature=INF), {1, 3}),
        ([-3e38, 3e38, 3e38], Settings(1e-6, top_p=0.9), {1, 2}),
        # Top-p sees the full distribution: after top-k, token 0 would hold 0.5 by itself.
        ([0, 0, 0, 0, 0], Settings(top_k=2, top_p=0.3), {0, 1}),
    ],
    ids=str,
)
def test_support(sampler: Sampler, row: list[float], settings: Settings, support: set[int]) -> None:
    batch = repeat_row(row, settings, rows=8)
    assert set(sampler(*batch).tolist()) == support


def test_greedy_ties_across_blocks_go_to_the_lowest_id(sampler: Sampler) -> None:
    logits = torch.zeros(1, 70_000, dtype=torch.bfloat16)
    logits[0, [32_768 + 9, 65_536 + 2, 65_536 + 9]] = 1
    assert sampler(*make_batch(logits, [Settings(top_k=1)])) == 32_768 + 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("settings", [Settings(), Settings(top_k=1), Settings(0.6, 2, 0.9, 0.1)])
def test_rows_without_a_finite_maximum_give_argmax(
    sampler: Sampler, settings: Settings, dtype: torch.dtype
) -> None:
    rows = [[-INF] * 3, [NAN] * 3, [1, NAN, NAN], [INF, 1, NAN], [1, INF, INF], [-INF, NAN, -INF]]
    logits = torch.tensor(rows, dtype=dtype)
    tokens = sampler(*make_batch(logits, [settings]))
    assert tokens.tolist() == logits.argmax(1).tolist() == [0, 0, 1, 2, 1, 1]


def test_the_first_nan_wins_across_tiles(sampler: Sampler) -> None:
    logits = torch.zeros(2, 5000)
    logits[0, [3, 2050, 4999]] = torch.tensor([INF, NAN, NAN])
    logits[1, 1024:] = NAN
    assert sampler(*make_batch(logits, [Settings()])).tolist() == [2050, 1024]


def against_the_noise(vocab: int, settings: Settings) -> Batch:
    """The worst case: each rejected winner is followed by the token that ranks just above it."""
    batch = make_batch(torch.zeros(1, vocab), [settings])
    return batch._replace(logits=-0.01 * noise_of(batch, 0).float()[None])


def test_logits_biased_against_the_noise(sampler: Sampler) -> None:
    batch = against_the_noise(1024, Settings(top_k=2))
    assert sampler(*batch).tolist() == oracle(batch)


def crowded_batch(seed: int, vocab: int) -> Batch:
    """Likely tokens share tiles and tie, as in a real vocabulary, under random settings."""
    generator = torch.Generator().manual_seed(seed)

    def one_of(*values):
        return values[torch.randint(len(values), (), generator=generator)]

    settings = [
        Settings(
            one_of(0.6, 1, 2), one_of(ALL, 2, 7, 300), one_of(1, 0.95, 0.4), one_of(0, 0, 0.02)
        )
        for _ in range(4)
    ]
    logits = torch.randn(4, vocab, generator=generator) - one_of(1, 2) * torch.arange(vocab).log1p()
    logits = logits.roll(one_of(0, -3, 1020), 1).mul(4).round().div(4)
    batch = make_batch(logits, settings)
    return batch._replace(seeds=batch.seeds + seed)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 9))]
)
def test_the_gpus_block_sizes_equal_the_oracle(run_probe: Callable[..., Any], seed: int) -> None:
    batch = crowded_batch(seed, 9 * 1024 + 5)
    assert run_probe("run_sample_in_gpu_blocks", *batch).tolist() == oracle(batch)


interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter counts passes")


@interpreted
def test_a_typical_verify_reads_its_logits_little_more_than_once(run_probe) -> None:
    logits = example_logits(8, 163_840, torch.device("cpu"))
    batch = make_batch(logits, [Settings(0.6, top_p=0.95)] * 2)
    passes, tokens = run_probe("count_passes", *batch)
    assert 1 < passes < 1.2
    assert tokens == oracle(batch)


@interpreted
@pytest.mark.parametrize(
    ("logits", "settings", "most"),
    [
        ("random", Settings(top_k=1), 1),
        ("random", Settings(top_p=1e-9), 1.02),
        ("random", Settings(), 2.001),
        ("flat", Settings(top_k=2), 1.2),
        ("flat", Settings(0.6, top_p=0.95), 3),
        ("flat", Settings(top_p=0.001), 5),
        # Two passes, a draw, and two for each of a rank's 52 bits, bound any row.
        pytest.param("biased", Settings(top_k=200), 107, marks=pytest.mark.full),
        ("biased", Settings(top_k=2), 3),
    ],
    ids=str,
)
def test_worst_cases_are_bounded(run_probe, logits: str, settings: Settings, most: float) -> None:
    batch = against_the_noise(163_840, settings)
    if logits != "biased":
        rows = example_logits(1, 163_840, torch.device("cpu"))
        batch = batch._replace(logits=rows * (logits == "random"))
    passes, tokens = run_probe("count_passes", *batch)
    assert 1 <= passes <= most
    assert tokens == oracle(batch)


def test_the_offset_adds_to_the_positions() -> None:
    batch = mixed_batch(2, 301, torch.float32)
    later = batch._replace(positions=batch.positions + 1)
    assert sample_reference(*batch, 1).tolist() == oracle(later) != oracle(batch)


@pytest.mark.parametrize("requests", [0, 2])
def test_no_rows(sampler: Sampler, requests: int) -> None:
    tokens = sampler(*make_batch(torch.empty(0, 7), [Settings()] * requests))
    assert (tokens.shape, tokens.dtype) == ((0,), torch.int64)


@pytest.mark.parametrize("function", [sample, sample_reference])
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("logits", torch.zeros(3, 5), "3 rows do not split into 2 requests"),
        ("logits", torch.zeros(5, 4).T, "strides"),
        ("temperatures", torch.ones(2, 1), "temperatures"),
        ("top_ks", torch.ones(2, dtype=torch.int64), "top_ks"),
        ("positions", torch.arange(2), "positions"),
    ],
)
def test_bad_arguments_are_named(function: Sampler, field: str, value: Any, message: str) -> None:
    batch = make_batch(torch.zeros(4, 5), [Settings()] * 2)
    with pytest.raises(AssertionError, match=message):
        function(*batch._replace(**{field: value}))
