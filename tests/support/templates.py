"""Small chat templates with the traits of public ones that decide which parser is right."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_OFF = "enable_thinking is defined and not enable_thinking"
_STRIPPED = "{{ (m.content or '').split('</think>')[-1] }}"


def _template(user, assistant, call, prompt, start="", end="", reply="{{ m.content or '' }}"):
    return (
        f"{start}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{assistant}{reply}"
        f"{{% for tc in m.tool_calls or [] %}}{{% set f = tc.function %}}{call}{{% endfor %}}"
        f"{{% else %}}{user}{{{{ m.content }}}}{{% endif %}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{assistant}{prompt}{{% endif %}}"
    )


def _kimi(prompt, **parts):
    call = "<|tool_calls_section_begin|>{{ tc.id }}<|tool_calls_section_end|>"
    roles = "<|im_user|>user<|im_middle|>", "<|im_assistant|>assistant<|im_middle|>"
    return _template(*roles, call, prompt, end="<|im_end|>", **parts)


def _glm(prompt, gap=""):
    call = f"<tool_call>{{{{ f.name }}}}{gap}<arg_key>k</arg_key><arg_value>v</arg_value>"
    reply = "<think></think>{{ m.content }}"
    return _template("<|user|>", "<|assistant|>", call, prompt, "[gMASK]<sop>", reply=reply)


def _deepseek(call, prompt, start="", reply=_STRIPPED):
    return _template("<｜User｜>", "<｜Assistant｜>", call, prompt, start, reply=reply)


def _qwen(prompt, **parts):
    call = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
    roles = "<|im_start|>user\n", "<|im_start|>assistant\n"
    return _template(*roles, call, prompt, end="<|im_end|>", **parts)


_KIMI_REPLY = "<think>{{ m.reasoning_content }}</think>{{ m.content }}"
_QWEN_REPLY = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_CALLS = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"
# R1 joins strings, so it takes the arguments as JSON only.
_R1_CALL = _CALLS + "{{ tc.type }}<｜tool▁sep｜>{{ f.name + '\n' + f.arguments }}"
_V31_CALL = _CALLS + "{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}"
_V32_CALL = '<{{ dsml }}function_calls>\n<{{ dsml }}invoke name="{{ f.name }}">'
# Copies that take either switch, in a way that SGLang's rules do not follow.
_EDITED = "{% set on = thinking if thinking is defined else enable_thinking %}"
_SWITCHED = "<think>{% if not on %}</think>{% endif %}"

TEMPLATES = {
    "Kimi-K2.5": _kimi(
        "<think>{% if thinking is defined and thinking is false %}</think>{% endif %}",
        reply=_KIMI_REPLY,
    ),
    "Kimi-K2-Thinking": _kimi("", reply=_KIMI_REPLY),
    "Kimi-K2-Instruct": _kimi(""),
    "GLM-4.5": _glm(f"{{% if {_OFF} %}}<think></think>{{% endif %}}", gap="\n"),
    "GLM-4.7": _glm(f"{{{{ '</think>' if {_OFF} else '<think>' }}}}"),
    "GLM-5.2": _glm(f"<think>{{% if {_OFF} %}}</think>{{% endif %}}"),
    "DeepSeek-V3": _deepseek(_R1_CALL, "", reply="{{ m.content }}"),
    "DeepSeek-R1": _deepseek(_R1_CALL, "<think>\n"),
    "DeepSeek-R1-0528": _deepseek(_R1_CALL, ""),
    "DeepSeek-V3.1": _deepseek(
        _V31_CALL,
        "{{ '<think>' if thinking else '</think>' }}",
        "{% if not thinking is defined %}{% set thinking = false %}{% endif %}",
    ),
    "DeepSeek-V3.1, edited": _deepseek(_V31_CALL, _SWITCHED, _EDITED),
    "DeepSeek-V3.2, edited": _deepseek(_V32_CALL, _SWITCHED, _EDITED + "{% set dsml='｜DSML｜' %}"),
    "Qwen3": _qwen(
        "{% if enable_thinking is defined and enable_thinking is false %}"
        "<think>\n\n</think>\n\n{% endif %}",
        reply=_QWEN_REPLY + _STRIPPED,
    ),
    "Qwen3-Thinking-2507": _qwen("<think>\n", reply=_QWEN_REPLY + _STRIPPED),
    "Qwen3-Instruct-2507, edited": _qwen("", reply=_QWEN_REPLY + _STRIPPED),
    "Qwen2.5": _qwen(""),
    "MiniMax-M2": _template("]~b]user\n", "]~b]ai\n", "<minimax:tool_call>", "<think>\n"),
    "gpt-oss": _template(
        "<|start|>user<|message|>",
        "<|start|>assistant",
        "",
        "",
        end="<|end|>",
        reply="<|channel|>final<|message|>{{ m.content }}",
    ),
    "Llama-3": _template("<|start_header_id|>user\n", "<|start_header_id|>assistant\n", "", ""),
    "no control tokens": _template("User: ", "\nAssistant: ", "", ""),
}


def tokenizer_for(template):
    """Bytes, and a token for each mark that the template writes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    marks = re.findall(r"<[|｜][\w▁]+[|｜]>|</?(?:think|tool_call|arg_\w+)>|\]~b\]", template)
    tokenizer.add_tokens(sorted(set(marks)))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
