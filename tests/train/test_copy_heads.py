"""Copy heads, before any training."""

import random
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from sgl_eagle.datagen.states import Entry
from sgl_eagle.train.data.batches import Batch
from sgl_eagle.train.model.copy_heads import add_copy_heads
from sgl_eagle.train.model.draft_model import load_drafter, new_drafter
from support import layouts

TOKENS = range(3, 259)


@pytest.fixture
def drafter(teacher):
    """With a head that is the embedding, as the tiny target's own mutes most tokens."""
    torch.manual_seed(0)
    new = new_drafter(teacher, layouts.OUTPUTS, torch.tensor(TOKENS), None)
    new.set_vocabulary(new.embedding, new.token_ids)
    return new


def repeats(drafter, seeds):
    """Random prompts, each its own response, with states that are their tokens' embeddings."""
    tokens = torch.tensor([2 * random.Random(seed).sample(TOKENS, 16) for seed in seeds]).flatten()
    entries = [Entry(seed, Path(), 0, length=32, prompt_length=16) for seed in seeds]
    states = drafter.embedding[tokens]
    return Batch(entries, tokens, states.repeat(1, 3), states)


@torch.no_grad()
def accuracy(drafter, batch):
    drafts = batch.drafts()
    logits = next(drafter.unroll(batch, drafts, 1)) @ drafter.head.T
    wanted = batch.tokens.roll(-1)[drafts.reads]
    return (drafter.token_ids[logits.argmax(1)] == wanted).float().mean()


def test_they_continue_a_text_that_they_have_seen_only_in_its_context(drafter):
    fitted, unseen = repeats(drafter, range(80)), repeats(drafter, range(80, 96))
    assert accuracy(drafter, unseen) < 0.05
    add_copy_heads(drafter, 3, [fitted], seed=0)
    assert accuracy(drafter, unseen) > 0.3


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_other_weights_stay_and_the_checkpoint_loads(tmp_path, teacher, drafter, count):
    before, heads = drafter.network.state_dict(), drafter.network.config["num_key_value_heads"]
    add_copy_heads(drafter, count, [repeats(drafter, range(20))], seed=0)
    for name, weight in drafter.network.state_dict().items():
        assert weight[tuple(map(slice, before[name].shape))].equal(before[name]), name
    drafter.write(tmp_path, {})
    assert AutoConfig.from_pretrained(tmp_path).num_key_value_heads == heads + count
    assert load_drafter(tmp_path, teacher).network.config["num_key_value_heads"] == heads + count
