"""Small chat templates with the traits of public ones that decide which parser is right."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_OFF = "enable_thinking is defined and not enable_thinking"
_STRIPPED = "{{ (m.content or '').split('</think>')[-1] }}"
_JSON = "{{ f.arguments | tojson }}"


def _pairs(pair):
    pair = pair.replace("KEY", "{{ key }}").replace("VALUE", "{{ value }}")
    return f"{{% for key, value in f.arguments.items() %}}{pair}{{% endfor %}}"


def _template(user, assistant, call, prompt, start="", end="", reply="{{ m.content or '' }}"):
    return (
        f"{start}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{assistant}{reply}"
        f"{{% for tc in m.tool_calls or [] %}}{{% set f = tc.function %}}{call}{{% endfor %}}"
        f"{{% else %}}{user}{{{{ m.content }}}}{{% endif %}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{assistant}{prompt}{{% endif %}}"
    )


def _kimi(prompt, **parts):
    call = (
        "<|tool_calls_section_begin|><|tool_call_begin|>{{ tc.id }}<|tool_call_argument_begin|>"
        f"{_JSON}<|tool_call_end|><|tool_calls_section_end|>"
    )
    roles = "<|im_user|>user<|im_middle|>", "<|im_assistant|>assistant<|im_middle|>"
    return _template(*roles, call, prompt, end="<|im_end|>", **parts)


def _glm(prompt, gap=""):
    pairs = _pairs(f"<arg_key>KEY</arg_key>{gap}<arg_value>VALUE</arg_value>{gap}")
    call = f"<tool_call>{{{{ f.name }}}}{gap}{pairs}</tool_call>"
    reply = "<think></think>{{ m.content }}"
    return _template("<|user|>", "<|assistant|>", call, prompt, "[gMASK]<sop>", reply=reply)


def _deepseek(call, prompt, start="", reply=_STRIPPED):
    return _template("<｜User｜>", "<｜Assistant｜>", call, prompt, start, reply=reply)


def _mistral(call):
    return _template("[INST]", "[/INST]", f"[TOOL_CALLS]{{{{ f.name }}}}{call}", "", end="</s>")


def _xml(tag):
    pairs = _pairs("<parameter=KEY>VALUE</parameter>\n")
    call = f"<{tag}>\n<function={{{{ f.name }}}}>\n{pairs}</function>\n</{tag}>"
    return _template("<|user|>", "<|assistant|>", call, "")


def _dsml(section):
    pairs = _pairs(
        '<{{ dsml }}parameter name="KEY" string="{{ (value is string) | tojson }}">'
        "VALUE</{{ dsml }}parameter>\n"
    )
    invoke = '<{{ dsml }}invoke name="{{ f.name }}">\n' + pairs + "</{{ dsml }}invoke>"
    call = f"<{{{{ dsml }}}}{section}>\n{invoke}\n</{{{{ dsml }}}}{section}>"
    return _deepseek(call, _SWITCHED, _EDITED + "{% set dsml='｜DSML｜' %}")


def _qwen(prompt, **parts):
    call = '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + _JSON + "}\n</tool_call>"
    roles = "<|im_start|>user\n", "<|im_start|>assistant\n"
    return _template(*roles, call, prompt, end="<|im_end|>", **parts)


_KIMI_REPLY = "<think>{{ m.reasoning_content }}</think>{{ m.content }}"
_QWEN_REPLY = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_CALLS = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"
_CALLS_END = "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
# R1 joins strings, so it takes the arguments as JSON only.
_R1_BODY = "{{ f.name + '\n```json\n' + f.arguments }}\n```"
_R1_CALL = _CALLS + "{{ tc.type }}<｜tool▁sep｜>" + _R1_BODY + _CALLS_END
_V31_CALL = _CALLS + "{{ f.name }}<｜tool▁sep｜>" + _JSON + _CALLS_END
_MINIMAX_CALL = (
    '<minimax:tool_call>\n<invoke name="{{ f.name }}">\n'
    + _pairs('<parameter name="KEY">VALUE</parameter>\n')
    + "</invoke>\n</minimax:tool_call>"
)
_LLAMA_CALL = '{"name": "{{ f.name }}", "parameters": ' + _JSON + "}"
_LLAMA_ROLES = "<|start_header_id|>user\n", "<|start_header_id|>assistant\n"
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
    "DeepSeek-V3.2, edited": _dsml("function_calls"),
    "DeepSeek-V4, edited": _dsml("tool_calls"),
    "Qwen3": _qwen(
        "{% if enable_thinking is defined and enable_thinking is false %}"
        "<think>\n\n</think>\n\n{% endif %}",
        reply=_QWEN_REPLY + _STRIPPED,
    ),
    "Qwen3-Thinking-2507": _qwen("<think>\n", reply=_QWEN_REPLY + _STRIPPED),
    "Qwen3-Instruct-2507, edited": _qwen("", reply=_QWEN_REPLY + _STRIPPED),
    "Qwen2.5": _qwen(""),
    "QwQ": _qwen("{% if messages[-1].role == 'user' %}<think>\n{% endif %}"),
    "MiniMax-M2": _template("]~b]user\n", "]~b]ai\n", _MINIMAX_CALL, "<think>\n"),
    "gpt-oss": _template(
        "<|start|>user<|message|>",
        "<|start|>assistant",
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON,
        "",
        end="<|end|>",
        reply="<|channel|>final<|message|>{{ m.content }}",
    ),
    "Qwen3-Coder": _xml("tool_call"),
    "Seed-OSS": _xml("seed:tool_call"),
    "Devstral": _mistral("[ARGS]" + _JSON),
    "Mistral-Small-3.2": _mistral("[CALL_ID]{{ tc.id }}[ARGS]" + _JSON),
    "Llama-3": _template(*_LLAMA_ROLES, "", ""),
    "Llama-3.1": _template(*_LLAMA_ROLES, _LLAMA_CALL, "", end="<|eot_id|>"),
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
