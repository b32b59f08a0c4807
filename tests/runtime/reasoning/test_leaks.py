"""What counts as a leak, and what the server says to do. Expected values are model-labelled."""

import pytest

from sgl_eagle.runtime.reasoning.leaks import LeakWatch, advice


@pytest.mark.parametrize(
    ("reasoning", "content", "tags"),
    [
        ("", "r</think>a</think>", ["</think>"]),
        ("", "\n<think>r", ["<think>"]),
        ("", "◁think▷r◁/think▷a", ["◁think▷"]),
        ("", "<|channel|>analysis<|message|>r", ["<|channel|>analysis"]),
        ("", "Write <think> and </think>.", []),
        ("", "1 < 2 </thin", []),
        ("r", "End with </think>.", []),
    ],
)
def test_however_the_reply_is_cut(reasoning, content, tags):
    for size in range(1, len(content) + 1):
        found = []
        watch = LeakWatch(found.append)
        watch.feed(reasoning, "")
        for start in range(0, len(content), size):
            watch.feed("", content[start : start + size])
        assert found == tags


@pytest.mark.parametrize(
    ("tag", "parser", "suggestion", "expected"),
    [
        ("</think>", None, "kimi_k2", "--reasoning-parser kimi_k2."),
        ("<think>", None, None, "--reasoning-parser deepseek-r1."),
        ("</think>", "gpt-oss", "qwen3", "--reasoning-parser qwen3."),
        ("[THINK]", "qwen3", "qwen3", "--reasoning-parser mistral."),
        ("</think>", "qwen3", "qwen3", "--chat-template"),
        ("<seed:think>", None, None, "no --reasoning-parser"),
    ],
)
def test_the_advice_names_the_flag(tag, parser, suggestion, expected):
    assert expected in advice(tag, parser, suggestion)
