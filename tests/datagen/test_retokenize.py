"""From a reply's text back to the token ids that the model wrote."""

from pathlib import Path

import pytest

from sgl_eagle.client.replies import Reply
from sgl_eagle.datagen.chat_template import Template, UnusablePromptError, from_user
from sgl_eagle.datagen.generation_client import read_completion
from sgl_eagle.datagen.retokenize import Retokenizer, Usage
from support.templates import TEMPLATES, tokenizer_for

CHAT = from_user("Why?")
THOUGHT, ANSWER = "Hm, grüß dich.\n\nSo.", "Because of <b>中文</b>."
ANALYSIS = "<|channel|>analysis<|message|>R<|end|><|start|>assistant"
# What each family writes around its reasoning R and its answer A.
OUTPUTS = [
    ("Kimi-K2.5", "R</think>A<|im_end|>"),
    ("Kimi-K2.5", "</think>A<|im_end|>"),
    ("Kimi-K2-Thinking", "<think>R</think>A<|im_end|>"),
    ("Kimi-K2-Instruct", "A<|im_end|>"),
    ("GLM-4.7", "R</think>A<|user|>"),
    ("DeepSeek-R1", "R\n</think>\n\nA<｜User｜>"),
    ("Qwen3", "<think>\nR\n</think>\n\nA<|im_end|>"),
    ("Qwen3", "<think>\n\n</think>\n\nA<|im_end|>"),
    ("Qwen3", "<think>\nR"),
    ("Qwen3-Thinking-2507", "R\n</think>\n\nA"),
    ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>A<|end|>"),
    ("gpt-oss", "<|channel|>final<|message|>A<|end|>"),
]


def template_for(name):
    template = Template(Path("unused"), trust_remote_code=False)
    template.tokenizer = tokenizer_for(TEMPLATES[name])
    return template


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(("name", "output"), OUTPUTS)
def test_each_familys_output_comes_back_from_its_trimmed_parts(name, output, field):
    template, finished = template_for(name), output.endswith(">")
    written = template.encode(output.replace("A", ANSWER).replace("R", THOUGHT))
    reply = Reply(
        ANSWER if "A" in output else "",
        {field: THOUGHT} if "R" in output else {},
        "stop" if finished else "length",
    )
    prompt = template.prompt(CHAT)
    usages = [Usage(len(prompt), len(written) - uncounted) for uncounted in {0, finished}]
    for usage in usages:
        assert Retokenizer(template).retokenize(CHAT, reply, usage) == (prompt, written)


def kimi(reply, written, prompt=None):
    template = template_for("Kimi-K2.5")
    usage = Usage(prompt or len(template.prompt(CHAT)), written)
    return template.decode(Retokenizer(template).retokenize(CHAT, reply, usage)[1])


def test_white_space_that_the_server_left_is_kept():
    assert kimi(Reply(" a", {"reasoning": " r \n"}), 8) == " r \n</think> a<|im_end|>"


def test_a_long_reply_may_be_a_few_tokens_off_and_keeps_the_servers_usual_layout():
    template = template_for("DeepSeek-R1")
    retokenizer, prompt = Retokenizer(template), len(template.prompt(CHAT))
    for _ in range(2):
        retokenizer.retokenize(CHAT, Reply("a", {"reasoning": "r"}), Usage(prompt, 7))
    for counted in (503, 509):  # It has 506 tokens, and 503 with no line breaks.
        _, ids = retokenizer.retokenize(
            CHAT, Reply("a", {"reasoning": "r" * 500}), Usage(prompt, counted)
        )
        assert "r\n</think>\n\na" in template.decode(ids)


def test_text_that_does_not_add_up_is_refused():
    with pytest.raises(UnusablePromptError, match=r"wrote 40 tokens.*reasoning being dropped"):
        kimi(Reply("Yes."), 40)
    with pytest.raises(UnusablePromptError, match="read 99 prompt tokens"):
        kimi(Reply("a", {"reasoning": "r"}), 4, prompt=99)
    with pytest.raises(UnusablePromptError, match="no think tokens"):
        Retokenizer(template_for("Llama-3")).retokenize(CHAT, Reply("a", {"reasoning": "r"}), None)


def test_a_tokenizer_that_changes_the_text_is_refused():
    from tokenizers.normalizers import NFKC

    template = template_for("Kimi-K2.5")
    template.tokenizer.backend_tokenizer.normalizer = NFKC()
    with pytest.raises(UnusablePromptError, match="does not come back the same"):
        Retokenizer(template).retokenize(CHAT, Reply("x²", {"reasoning": "r"}), None)


def test_ids_are_read_from_vllms_places_and_only_if_they_are_all_there():
    choice = {"message": {"content": "a"}, "finish_reason": "stop", "token_ids": [3, 4]}
    body = {"choices": [choice], "prompt_token_ids": [1], "usage": {"prompt_tokens": 1}}
    body["usage"]["completion_tokens"] = 2
    assert read_completion(body).ids == ([1], [3, 4])
    body["usage"]["completion_tokens"] = 9
    assert read_completion(body).ids is None
