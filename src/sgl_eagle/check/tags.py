"""Think tags left in a reply, and the reasoning parser that would have removed them."""

import re

from sgl_eagle.common.think_tags import FORMATS, HARMONY_PARSER

PAIRS = [(each.opening, each.closing) for each in FORMATS if each.parser != HARMONY_PARSER]
# gpt-oss frames its channels with special tokens. Where the server skips those, the channels' names
# are left glued to the text: "analysisThe user asks...assistantfinal5".
_CHANNELS = r"<\|(?:channel|message|start|end)\|>|\Aanalysis(?=[A-Z])|assistantfinal"
_TAG = re.compile("|".join([*(re.escape(tag) for pair in PAIRS for tag in pair), _CHANNELS]))

# A pattern for the model's name or its rendered prompt, then SGLang's parser and vLLM's. The first
# match wins: DeepSeek's distilled models have Qwen3 in their names.
_FAMILIES = (
    (r"kimi-?k2|<\|im_middle\|>", "kimi_k2", "kimi_k2"),
    (r"gpt-?oss|<\|start\|>assistant", "gpt-oss", "openai_gptoss"),
    (r"glm-?[45]|\[gMASK\]", "glm45", "glm45"),
    (r"deepseek-?r1", "deepseek-r1", "deepseek_r1"),
    (r"deepseek-?v3", "deepseek-v3", "deepseek_v3"),
    (r"minimax-?m2", "minimax", "minimax_m2"),
    (r"qwen3", "qwen3", "qwen3"),
)


def tags_in(text: str) -> list[str]:
    return list(dict.fromkeys(_TAG.findall(text)))


def unbalanced(text: str) -> bool:
    return any(text.count(opening) != text.count(closing) for opening, closing in PAIRS)


def opens_thinking(rendered: str | None) -> bool:
    """Whether the prompt ends inside a think block, so that the output has no opening tag."""
    return (rendered or "").rstrip().endswith(tuple(opening for opening, _ in PAIRS))


def parser_for(model: str, rendered: str | None, engine: str | None) -> str | None:
    for evidence in (rendered or "", model):
        for pattern, sglang, vllm in _FAMILIES:
            if re.search(pattern, evidence, re.IGNORECASE):
                return vllm if engine == "vllm" else sglang
    return None
