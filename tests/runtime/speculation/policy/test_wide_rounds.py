"""The policy with copy drafts, simulated on replies that repeat their prompt or do not."""

import random
from itertools import pairwise

import pytest

from sgl_eagle.common.draft_shape import widest_batch
from support.simulation import GOOD, CopyingSimulation, chat, edit

EDITS = [edit(seed) for seed in range(16)]
CHATS = [chat(seed, 200 + 17 * seed) for seed in range(16)]
WITH_AND_WITHOUT_A_DRAFTER = pytest.mark.parametrize("rates", [GOOD, None], ids=["eagle", "copy"])


def cheap_rows(batch, depth, steps):
    """A large model on a GPU: bound by memory at any width."""
    return 1 + 0.004 * batch * (depth + 1) + 0.12 * steps


def dear_rows(batch, depth, steps):
    """Bound by arithmetic above 4 rows, so a wider round can at best tie."""
    return max(1, batch * (depth + 1) / 4) + 0.01 * steps


def launch_bound(batch, depth, steps):
    """Any verify costs much more than a plain round, and so does any drafting."""
    return 1 + (0.3 + 0.004 * batch * depth if depth else 0) + (0.5 + 0.03 * steps if steps else 0)


def seconds(rounds):
    return sum(each.seconds for each in rounds)


def plain_seconds(cost, texts, users):
    """With one token a round, a request takes as many rounds as its reply has tokens."""
    ends = [0] * users
    for text in texts:
        ends[ends.index(min(ends))] += len(text.tokens) - text.start
    spans = enumerate(pairwise([0, *sorted(ends)]))
    return sum((end - start) * cost(users - idle, 0, 0) for idle, (start, end) in spans)


@pytest.mark.parametrize("users", [1, 8])
def test_copies_on_cheap_rows_get_wide_rounds_without_the_drafter_s_passes(users):
    texts = EDITS[: 4 + users]
    rounds = CopyingSimulation(cheap_rows, GOOD).serve(texts, users)
    narrow = CopyingSimulation(cheap_rows, GOOD, wide=()).serve(texts, users)
    assert seconds(narrow) / seconds(rounds) > 2
    wide = [each.shape for each in rounds if each.shape.is_wide]
    assert wide.count((15, 1, True)) > 2 / 3 * len(wide)


@pytest.mark.parametrize("users", [1, 8])
def test_copies_on_cheap_rows_get_wide_rounds_with_no_drafter(users):
    texts = EDITS[: 4 + users]
    rounds = CopyingSimulation(cheap_rows, None).serve(texts, users)
    assert plain_seconds(cheap_rows, texts, users) / seconds(rounds) > 5


@WITH_AND_WITHOUT_A_DRAFTER
@pytest.mark.parametrize("users", [1, 4])
def test_copies_on_dear_rows_stay_narrow(users, rates):
    """A cold start pays once for timing the wide arms, which take up to 16 plain rounds each."""
    rng = random.Random(0)
    spans = (tuple(1 + int(rng.expovariate(1 / 25)) for _ in range(12)) for _ in range(12))
    texts = [edit(seed, each) for seed, each in enumerate(spans)]
    simulation, narrow = (CopyingSimulation(dear_rows, rates, wide=each) for each in ((7, 15), ()))
    for least in (0.96, 0.98):
        rounds = simulation.serve(texts, users)
        assert sum(each.shape.is_wide for each in rounds) < 0.03 * len(rounds)
        assert seconds(narrow.serve(texts, users)) / seconds(rounds) > least


@WITH_AND_WITHOUT_A_DRAFTER
@pytest.mark.parametrize("delay", [0, 1])
def test_it_drops_back_as_soon_as_a_result_shows_that_the_copying_has_ended(delay, rates):
    simulation = CopyingSimulation(cheap_rows, rates, delay=delay)
    simulation.serve(EDITS[:2])
    for span in range(100, 116, 3):
        rounds = simulation.serve([edit(span, (span,), between=40)])
        after = [each.shape.is_wide for each in rounds if each.written[0] > span]
        assert rounds[-len(after) - 1].shape.is_wide
        assert not any(after[delay:])


def test_a_batch_too_large_for_a_width_s_graphs_never_gets_it():
    rounds = CopyingSimulation(cheap_rows, GOOD).serve(EDITS, users=12)
    assert max(each.shape.depth for each in rounds if len(each.written) > widest_batch(15)) == 7


@pytest.mark.parametrize("users", [1, 8])
@pytest.mark.parametrize("cost", [cheap_rows, dear_rows, launch_bound])
def test_wide_arms_cost_chat_under_1_percent(cost, users):
    """One start alone can vary by as much."""
    texts, total = CHATS[: 6 + users], {(): 0, (7, 15): 0}
    for wide in total:
        for seed in range(2):
            total[wide] += seconds(
                CopyingSimulation(cost, GOOD, wide=wide, seed=seed).serve(texts, users)
            )
    assert total[()] / total[7, 15] > 0.99


@pytest.mark.parametrize("users", [1, 8])
@pytest.mark.parametrize("cost", [cheap_rows, dear_rows, launch_bound])
def test_with_no_drafter_chat_is_as_fast_as_never_drafting(cost, users):
    texts = CHATS[: 6 + users]
    rounds = CopyingSimulation(cost, None).serve(texts, users)
    assert plain_seconds(cost, texts, users) / seconds(rounds) > 0.98
