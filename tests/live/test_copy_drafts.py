"""Copy drafts on tiny models, beside each kind of drafter and alone. Every lookup is audited."""

import time
from functools import partial

import pytest

from support import tiny
from support.reference import Reference
from support.servers import AUDITED, OVERLAP, at_once, serve

LOGPROBS = {"return_logprob": True}
CONTEXT = 512
TIGHT = (
    *("--page-size", 4, "--chunked-prefill-size", 64, "--context-length", CONTEXT),
    *("--max-total-tokens", 640, "--schedule-conservativeness", 0.1),
    *("--speculative-disable-batch-threshold", 6, "--enable-metrics"),
)
SLOW_SETUPS = (
    *("llama-eagle-tp2", "llama-eagle-mixed", "deepseek-eagle-no-overlap", "glm-mtp"),
    *("deepseek-copy-tp2", "llama-copy-no-overlap", "llama-copy-mixed", "glm-copy"),
)


@pytest.fixture(
    scope="module",
    params=[
        "llama-eagle",
        "llama-copy",
        *(pytest.param(setup, marks=pytest.mark.full) for setup in SLOW_SETUPS),
    ],
)
def copying(request, tmp_path_factory):
    folder, setup = tmp_path_factory.mktemp("copying"), request.param
    model, source, *_ = setup.split("-")
    target, drafter = tiny.WITH_DRAFTERS[model](folder)
    ranks = 2 if "tp2" in setup else 1
    flags = {
        "eagle": ["--drafter", drafter],
        "mtp": ["--speculative-algorithm", "NEXTN"],
        "copy": ["--drafter", "copy"],
    }[source]
    flags += [*TIGHT, "--tp-size", ranks, *[OVERLAP] * ("no-overlap" not in setup)]
    flags += ["--enable-mixed-chunk"] * ("mixed" in setup)
    # A GPU has no float32 kernel for sparse attention.
    with serve(folder, target, *flags, env=AUDITED, gpus=ranks * (model != "glm")) as server:
        yield server, Reference(target), source


def wide_rounds(server):
    return sum(n for depth, n in server.speculation()["rounds_by_depth"].items() if int(depth) > 3)


def test_greedy_replies_are_unchanged_by_long_accepted_runs(copying):
    """A tiny model falls into loops, which a copy predicts to the end."""
    server, reference, _ = copying
    prompts = tiny.prompts(7)
    replies = [server.generate(prompt, 120, LOGPROBS, ignore_eos=True) for prompt in prompts[:4]]
    replies += server.generate(prompts[4:], 60, LOGPROBS, ignore_eos=True)
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.assert_greedy(prompt, reply)
    widest = 7 if reference.model.config.model_type == "glm_moe_dsa" else 15
    assert len(by_position := server.speculation()["accepted_by_position"]) == widest
    assert by_position[-1] > 0


def test_seeded_replies_are_unchanged(copying):
    server, reference, _ = copying
    before, prompt = wide_rounds(server), tiny.prompts(1)[0]
    samplings = [{"temperature": 0.5 * 2**n, "top_p": 0.95, "sampling_seed": n} for n in range(4)]
    calls = [partial(server.generate, prompt, 60, ignore_eos=True, **s) for s in samplings]
    replies = [*(call() for call in calls), *at_once(calls)]
    for sampling, reply in zip(samplings * 2, replies, strict=True):
        assert reply["output_ids"] == reference.draws(prompt, reply["output_ids"], **sampling)
    assert wide_rounds(server) > before


def test_twins_that_are_chunked_cached_and_retracted_copy_only_their_own_tokens(copying):
    """Each twin's reply would be the perfect copy for the other, or for the next in its row."""
    server, reference, _ = copying

    def arrive(delay, prompt):
        time.sleep(delay)
        return server.generate(prompt, 150)

    shared = [3 + n * 7 % 250 for n in range(90)]
    prompts = [shared + own for own in tiny.prompts(5, seed=1)] * 2
    replies = at_once([partial(arrive, 0.02 * n, prompt) for n, prompt in enumerate(prompts)])
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.assert_greedy(prompt, reply)
    for happened in ("num_retractions", "cached_tokens"):
        assert sum(reply["meta_info"][happened] for reply in replies) > 0, happened


def test_wide_rounds_take_nothing_from_the_context(copying):
    server, reference, _ = copying
    prompt = tiny.LIVELY[:1] * 400
    before, tokens = wide_rounds(server), CONTEXT - len(prompt) - 4
    reply = server.generate(prompt, tokens, ignore_eos=True)
    assert len(reply["output_ids"]) == tokens
    reference.assert_greedy(prompt, reply)
    assert wide_rounds(server) > before


def test_drafts_are_counted_by_source(copying):
    server, _, source = copying
    server.generate(tiny.prompts(3, seed=2), 60, ignore_eos=True)
    server.flush()
    counts = server.speculation()
    for name, own in counts["by_source"].items():
        for kind, count in own.items():
            assert server.metric(f"sgl_eagle:{kind}_by_source_total", source=name) == count
        assert (own["proposed"] > own["accepted"] > 0) == (name == "copy" or source != "copy")
    for kind in ("proposed", "accepted"):
        assert sum(own[kind] for own in counts["by_source"].values()) <= sum(
            counts[f"{kind}_by_position"]
        )
    assert "drafter check" not in server.log


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "depths"),
    [
        (["--speculation", "on"], {3}),
        (["--speculative-num-steps", 3, "--speculative-num-draft-tokens", 8], {7}),
        (["--speculative-num-draft-tokens", 4], {3}),
    ],
    ids=["on", "cap-8", "cap-4"],
)
@pytest.mark.parametrize("source", ["eagle", "copy"])
def test_a_fixed_or_capped_width_is_kept(tmp_path, tiny_llama, source, flags, depths):
    target, drafter = tiny_llama
    flags = ["--drafter", drafter if source == "eagle" else "copy", OVERLAP, *flags]
    with serve(tmp_path, target, *flags, env=AUDITED) as server:
        reference = Reference(target)
        for prompt in tiny.prompts(4):
            reference.assert_greedy(prompt, server.generate(prompt, 100, ignore_eos=True))
        counts = server.speculation()
        assert {max(map(int, counts["rounds_by_depth"]))} == depths
        assert "on" not in flags or len(counts["rounds_by_depth"]) == 1
        assert counts["by_source"]["copy"]["accepted"] > 0


@pytest.mark.full
@pytest.mark.parametrize("mode", ["auto", "on"])
def test_a_model_with_learned_positions_is_served_to_the_end_of_its_context(tmp_path, mode):
    target = tiny.gpt2(tmp_path)
    flags = ["--drafter", "copy", "--speculation", mode, OVERLAP]
    with serve(tmp_path, target, *flags, env=AUDITED) as server:
        reference = Reference(target)
        for length in range(20, 36):
            prompt = tiny.LIVELY[:1] * length
            reply = server.generate(prompt, None, ignore_eos=True)
            assert length + len(reply["output_ids"]) >= tiny.LEARNED_POSITIONS - 2
            reference.assert_greedy(prompt, reply)
        assert server.speculation()["by_source"]["copy"]["accepted"] > 0


@pytest.mark.full
def test_a_request_that_fills_the_kv_cache_ends_by_its_length(tmp_path, tiny_llama):
    target, drafter = tiny_llama
    flags = ["--drafter", drafter, "--max-total-tokens", 200, OVERLAP]
    with serve(tmp_path, target, *flags, env=AUDITED) as server:
        reply = server.generate([5, 6, 7], None, ignore_eos=True)
    assert reply["meta_info"]["finish_reason"]["type"] == "length"
    assert 160 <= len(reply["output_ids"]) < 200
    Reference(target).assert_greedy([5, 6, 7], reply)
