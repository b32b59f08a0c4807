"""Conversations against a stand-in for a server's tokenizer, which counts characters."""

import json
from dataclasses import dataclass

import pytest

from sgl_eagle.bench.sweep.fit import SPARE_TOKENS, describe_fit, fit_replay
from sgl_eagle.bench.sweep.replay import Replay, choose_conversations
from sgl_eagle.common.errors import SglEagleError


@dataclass
class Tokenizing:
    context_length: int | None
    render: object = json.dumps

    async def prompt_length(self, body):
        return self.render and len(self.render(body))


@pytest.fixture
def replay(sweep_of):
    return Replay(sweep_of(["on"]).settings, choose_conversations(None, 0, 100, None)[0])


@pytest.mark.parametrize("room", [1750, 2200, 2700, 3300])
def test_exactly_the_turns_that_fit_every_server_are_kept(replay, room):
    limit = room + replay.settings.max_tokens + SPARE_TOKENS
    fit = fit_replay(replay, [Tokenizing(10**6), Tokenizing(limit), Tokenizing(None)])
    kept = {each.number: len(each.lengths) for each in replay.cut_to(fit.kept_turns).conversations}
    for logged in replay.conversations:
        sizes = [len(json.dumps(logged.prompt(turn))) for turn in range(len(logged.lengths))]
        assert kept.get(logged.number, 0) == sum(size <= room for size in sizes)
    (note,) = describe_fit(fit)
    assert f"context of {limit} tokens: number {min(fit.kept_turns)} " in note


def test_nothing_to_replay_is_an_error(replay):
    with pytest.raises(SglEagleError, match=r"no conversation's first turn fits .* 200 tokens"):
        fit_replay(replay, [Tokenizing(200)])


@pytest.mark.parametrize(
    ("render", "ignored"),
    [
        (json.dumps, []),
        (None, []),
        (lambda body: json.dumps(body["messages"]), ["tools"]),
        (lambda body: str([m["content"] for m in body["messages"]]), ["tools", "tool calls"]),
        (
            lambda body: str([m for m in body["messages"] if m["role"] != "tool"]),
            ["tools", "tool results"],
        ),
    ],
)
def test_what_the_template_ignores_is_found(replay, render, ignored):
    fit = fit_replay(replay, [Tokenizing(10**6, render)])
    assert (fit.not_rendered, fit.kept_turns) == (ignored, {})
