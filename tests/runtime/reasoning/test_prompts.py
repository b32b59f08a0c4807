"""Where each rendered prompt leaves the model. The expected values are model-labelled."""

import pytest

from sgl_eagle.runtime.reasoning.prompts import PromptReader, phase_after
from sgl_eagle.runtime.reasoning.splitting import Phase
from support.templates import TEMPLATES, tokenizer_for

UNDECIDED, OPENED, THINKING, ANSWERING = Phase


def phase(template, question="Why?", prefix="", **switches):
    tokenizer = tokenizer_for(TEMPLATES.get(template, template))
    messages = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **switches
    )
    prompt = tokenizer.encode(text) + tokenizer.encode(prefix)
    return phase_after(PromptReader(tokenizer).last_turn(prompt, prefix), prefix, "<tool_call>")


@pytest.mark.parametrize("question", ["Why?", "<think>", "a <think> b", "</think>"])
@pytest.mark.parametrize(
    ("model", "switches", "expected"),
    [
        ("Kimi-K2.5", {}, OPENED),
        ("Kimi-K2.5", {"thinking": False}, ANSWERING),
        ("Kimi-K2.5", {"enable_thinking": False}, OPENED),
        ("Kimi-K2-Thinking", {}, UNDECIDED),
        ("GLM-4.5", {}, UNDECIDED),
        ("GLM-4.7", {}, OPENED),
        ("GLM-4.7", {"enable_thinking": 0}, ANSWERING),
        ("GLM-4.7", {"enable_thinking": None}, ANSWERING),
        ("DeepSeek-R1", {}, OPENED),
        ("DeepSeek-V3.1, edited", {}, ANSWERING),
        ("DeepSeek-V3.2, edited", {"enable_thinking": True}, OPENED),
        ("Qwen3", {}, UNDECIDED),
        ("Qwen3", {"enable_thinking": False}, ANSWERING),
        ("MiniMax-M2", {}, OPENED),
        ("no control tokens", {}, UNDECIDED),
    ],
)
def test_switches_count_and_a_users_tags_do_not(model, switches, expected, question):
    assert phase(model, question, **switches) is expected


@pytest.mark.parametrize(
    ("model", "prefix", "expected"),
    [
        ("Kimi-K2.5", "r", THINKING),
        ("Kimi-K2.5", "r <|im_user|> r" * 200, THINKING),
        ("Kimi-K2.5", "r</think>", ANSWERING),
        ("Kimi-K2.5", "r</think>a<think>", ANSWERING),
        ("Qwen3", "\n", UNDECIDED),
        ("Qwen3", "a", ANSWERING),
        ("Qwen3", "a <think>", ANSWERING),
        ("Qwen3", "<think>r", THINKING),
        ("Qwen3", "<think>r<tool_call>", ANSWERING),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else None,
)
def test_a_continued_message(model, prefix, expected):
    assert phase(model, prefix=prefix) is expected


def test_a_template_that_starts_the_thought():
    assert phase(TEMPLATES["Qwen3-Thinking-2507"] + "Okay, so") is THINKING


@pytest.mark.parametrize("stranger", [-1, 1 << 70])
def test_ids_outside_the_vocabulary_are_not_decoded(stranger):
    tokenizer = tokenizer_for(TEMPLATES["Qwen3"])
    prompt = [5, stranger, *tokenizer.encode("<think>")]
    assert PromptReader(tokenizer).last_turn(prompt) == "<think>"
