"""The memory plan against SGLang's own start, at full size, on torch's meta device.

Every allocation is SGLang's, except the 8 MiB in each of FlashInfer's wrappers, which is from its
source. No graph is captured, so what capturing adds stays the plan's estimate.
"""

import functools
import shlex

import pytest

from sgl_eagle.common.draft_shape import WIDE_ROWS, widest_batch
from sgl_eagle.launch.nodes import hardware_for
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.plan import make_plan
from sgl_eagle.launch.prepare import resolve
from sgl_eagle.memory.speculation import GIB
from support import meta_gpu
from support.large_models import DRAFTER_KINDS, TARGETS, write_configs

RTX, B200, H200 = "rtx-pro-6000x8", "b200x8", "h200x8"
MTP = "--speculative-algorithm NEXTN"
# "node target [drafter kind] [flags]"
QUICK = [f"{RTX} kimi mla-drafter", f"{RTX} glm llama-drafter"]
FIXED_DEPTH = [
    f"{RTX} kimi llama-drafter --speculative-eagle-topk 4",
    f"{RTX} glm mla-drafter --worker stock",
    f"{B200} kimi mla-drafter --attn-dp-size 8",
    f"{H200} qwen-32b llama-drafter --speculative-eagle-topk 4",
]
# Here a wide round has more tokens than any of the drafter's, whose graphs are captured first.
SMALL_THRESHOLD = [
    f"{case} --speculative-disable-batch-threshold 8"
    for case in (f"{RTX} kimi llama-drafter", f"{RTX} qwen-32b llama-drafter", f"{B200} glm {MTP}")
]
OTHERS = [
    *(
        f"{node} {name} {kind}"
        for node in (RTX, B200)
        for name in TARGETS
        for kind in DRAFTER_KINDS
    ),
    *(f"{node} glm {MTP}" for node in (RTX, B200, H200)),
    *(f"{H200} {name} {kind}" for name in ("kimi", "glm") for kind in DRAFTER_KINDS),
    "h100x4 qwen-32b llama-drafter --tp-size 2",  # Plain serving would take one GPU.
    f"{RTX} kimi mla-drafter --speculation on --speculation-memory 1.5",
    f"{RTX} kimi mla-drafter --attention-backend flashinfer",
    f"{RTX} kimi mla-drafter --speculative-num-steps 6 --kv-cache-dtype fp8_e4m3",
    *(f"{node} {name} --drafter copy" for node in (RTX, B200) for name in ("kimi", "glm")),
    f"{B200} qwen-32b --drafter copy",
    f"{RTX} kimi mla-drafter --copy-drafts off",
    f"{B200} glm {MTP} --copy-drafts off",
    *SMALL_THRESHOLD,
    *FIXED_DEPTH,
]
# SGLang cannot run an MLA drafter beside a target with no MLA.
OTHERS = [case for case in OTHERS if case not in QUICK and not ("qwen" in case and "mla" in case)]
CASES = [*QUICK, *(pytest.param(case, marks=pytest.mark.full) for case in OTHERS)]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Gives a case's plan, what SGLang allocated, and what it did with speculation off."""
    models = write_configs(tmp_path_factory.mktemp("large"))

    def launch(case, *more):
        node, target, *flags = shlex.split(case)
        if flags[0] in DRAFTER_KINDS:
            flags[0] = f"--drafter={models}/{target}-{flags[0]}"
        options = parse_options([str(models / target), *flags, *more, "--dry-run"])
        hardware = hardware_for(node, dry_run=True)
        return resolve(make_plan(options, hardware), hardware)

    with meta_gpu.schedulers() as weigh:

        @functools.cache
        def start(case):
            gpu, planned = hardware_for(case.split()[0], dry_run=True).gpus[0], launch(case)
            found = weigh(gpu, tuple(planned.arguments))
            limit = [f"--max-running-requests={planned.fit.request_limit}"] * (case in FIXED_DEPTH)
            plain = launch(case.replace("--speculation on", ""), "--speculation=off", *limit)
            flags = [word for word in plain.arguments if word != "--eagle-worker=stock"]
            return planned.fit, found, weigh(gpu, tuple(flags))

        yield start


@pytest.mark.parametrize("case", CASES)
def test_speculation_stays_within_its_budget(start, case):
    fit, found, plain = start(case)
    budget = 1.5 if "--speculation-memory" in case else 3
    taken = found["buffers"] - plain["buffers"] + fit.plan.speculation.graphs
    print(
        f"Drafts for {fit.drafted_batch} requests in {taken / GIB:.2f} GiB, planned as "
        f"{fit.plan.speculation.total / GIB:.2f}, of which {fit.plan.speculation.graphs / GIB:.2f} "
        f"is the graphs' estimate. {found['kv_tokens']} KV tokens, planned as {fit.plan.kv_tokens}."
    )
    assert taken <= budget * GIB


@pytest.mark.parametrize("case", CASES)
def test_the_plan_is_within_a_tenth_of_what_sglang_allocates(start, case):
    fit, found, plain = start(case)
    plan = fit.plan
    assert plan.speculation.buffers == pytest.approx(found["buffers"] - plain["buffers"], rel=0.1)
    assert plan.weights == pytest.approx(found["weights"], rel=0.02)
    for part in ("drafter", "kv_cache", "kv_tokens"):
        assert getattr(plan, part) == pytest.approx(found[part], rel=0.1), part
    assert plan.free + plan.speculation.graphs == pytest.approx(found["free"], rel=0.1)


@pytest.mark.parametrize("case", CASES)
def test_the_server_drafts_for_the_batches_that_the_plan_says(start, case):
    fit, found, plain = start(case)
    if case in FIXED_DEPTH:
        assert (found["threshold"], found["request_limit"]) == (None, fit.drafted_batch)
    else:
        assert found["threshold"] == fit.drafted_batch
        if fit.drafted_batch and case not in SMALL_THRESHOLD:
            assert fit.drafted_batch >= 8
            assert f"Batches of more than {fit.drafted_batch} requests are not" in found["log"]
        # With or without speculation, SGLang admits at most one request for two KV tokens, and
        # between these bounds its limit is in proportion to the KV cache.
        limit = min(plain["request_limit"], found["kv_tokens"] // 2)
        if 2048 < limit < 4096:
            limit = pytest.approx(limit * found["kv_tokens"] / plain["kv_tokens"], abs=1)
        assert found["request_limit"] == limit


@pytest.mark.parametrize("case", CASES)
def test_wide_rounds_have_few_graphs_and_share_the_other_depths_buffers(start, case):
    fit, found, _ = start(case)
    is_narrow = case in FIXED_DEPTH or "--speculation on" in case or "--copy-drafts off" in case
    assert list(fit.wide_depths) == ([] if is_narrow else [7] if " glm " in case else [7, 15])
    assert found["wide_graphs"] == [
        [depth, min(widest_batch(depth), fit.drafted_batch or WIDE_ROWS), False]
        for depth in fit.wide_depths
    ]
    assert found["regrown"] < 2**20


@pytest.mark.parametrize("case", QUICK)
def test_warm_up_and_all_reduce_are_sized_for_the_widest_round(start, case):
    fit, found, plain = start(case)
    for size in ("warm_up_tokens", "all_reduce_rows"):
        assert found[size] == max(plain[size], 4 * fit.drafted_batch, WIDE_ROWS)


@pytest.mark.full
def test_unchunked_prefill_has_no_graphs_to_count(start):
    assert start(f"{RTX} kimi mla-drafter --chunked-prefill-size -1")[1]["threshold"] > 8


@pytest.mark.full
def test_two_batch_overlap_keeps_its_masks_apart_and_sglangs_limit(start):
    flags = "--enable-two-batch-overlap --attention-backend triton --attn-dp-size 8"
    _, found, _ = start(f"{B200} kimi mla-drafter {flags}")
    assert (found["masks"], found["request_limit"]) == (3, 48 // 8)
