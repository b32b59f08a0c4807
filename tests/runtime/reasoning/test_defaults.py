"""Which parsers a server gets, through the patched SGLang's own start-up code.

The expected values are model-labelled.
"""

import json

import pytest
from transformers import DeepseekV3Config, LlamaConfig

from support import tiny
from support.templates import TEMPLATES, tokenizer_for

RIGHT = {
    "Kimi-K2.5": ("kimi_k2", "kimi_k2"),
    "Kimi-K2-Thinking": ("kimi_k2", "kimi_k2"),
    "Kimi-K2-Instruct": (None, "kimi_k2"),
    "GLM-4.5": ("glm45", "glm"),
    "GLM-4.7": ("glm45", "glm47"),
    "GLM-5.2": ("glm45", "glm47"),
    "DeepSeek-V3": (None, "deepseekv3"),
    "DeepSeek-R1": ("deepseek-r1", "deepseekv3"),
    "DeepSeek-R1-0528": ("deepseek-r1", "deepseekv3"),
    "DeepSeek-V3.1": ("deepseek-v3", "deepseekv31"),
    "DeepSeek-V3.1, edited": ("deepseek-v3", "deepseekv31"),
    "DeepSeek-V3.2, edited": ("deepseek-v3", "deepseekv32"),
    "DeepSeek-V4, edited": ("deepseek-v3", "deepseekv4"),
    "Qwen3": ("qwen3", "qwen"),
    "Qwen3-Thinking-2507": ("qwen3", "qwen"),
    "Qwen3-Instruct-2507, edited": (None, "qwen"),
    "Qwen2.5": (None, "qwen"),
    "MiniMax-M2": ("minimax", "minimax-m2"),
    "gpt-oss": ("gpt-oss", "gpt-oss"),
    "QwQ": ("qwen3", "qwen"),
    "Qwen3-Coder": (None, "qwen3_coder"),
    "Seed-OSS": (None, None),
    "Devstral": (None, "mistral"),
    "Mistral-Small-3.2": (None, None),
    "Llama-3": (None, None),
    "Llama-3.1": (None, "llama3"),
    "no control tokens": (None, None),
}
KIMI = TEMPLATES["Kimi-K2.5"]


@pytest.fixture
def parsers(sglang, tmp_path):
    """The two parsers for a model with this template, started with these flags."""
    arguments, views = sglang("server_args"), sglang("arg_groups.model_override_base")
    from sgl_eagle.runtime.reasoning.defaults import resolve_parsers

    def resolve(template, *flags, config=None, vocabulary=None, declared=None):
        config = config or LlamaConfig(**tiny.SHAPE, architectures=["LlamaForCausalLM"])
        config.save_pretrained(tmp_path)
        tokenizer = tokenizer_for(vocabulary or template)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
        given = arguments.prepare_server_args(["--model-path", str(tmp_path), *map(str, flags)])
        declare = sglang("arg_groups.overrides").declare_resolution
        declare(given, "test", tokenizer_path=str(tmp_path), **(declared or {}))
        resolve_parsers(given)
        resolved = views.resolving_view(given)
        return resolved.reasoning_parser, resolved.tool_call_parser

    return resolve


@pytest.mark.parametrize("model", TEMPLATES)
def test_with_no_flag(parsers, model):
    assert parsers(TEMPLATES[model]) == RIGHT[model]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--reasoning-parser qwen3", ("qwen3", "kimi_k2")),
        ("--reasoning-parser none", (None, "kimi_k2")),
        ("--tool-call-parser none", ("kimi_k2", None)),
        ("--reasoning-parser none --tool-call-parser glm", (None, "glm")),
        ("--skip-tokenizer-init", (None, None)),
        ("--chat-template chatml", (None, None)),
    ],
)
def test_flags_win(parsers, flags, expected):
    assert parsers(KIMI, *flags.split()) == expected


def test_auto_is_corrected_too(parsers):
    assert parsers(TEMPLATES["Kimi-K2-Instruct"], "--reasoning-parser", "auto")[0] is None


@pytest.mark.parametrize(
    ("own", "given"), [("Kimi-K2.5", "Kimi-K2-Instruct"), ("Kimi-K2-Instruct", "Kimi-K2.5")]
)
def test_the_template_on_the_command_line_is_the_one_read(parsers, tmp_path, own, given):
    file = tmp_path / "given.jinja"
    file.write_text(TEMPLATES[given])
    assert parsers(TEMPLATES[own], "--chat-template", file) == RIGHT[given]


def test_a_processors_template_comes_before_the_tokenizers(parsers, tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": KIMI}))
    assert parsers(TEMPLATES["Kimi-K2-Instruct"]) == RIGHT["Kimi-K2.5"]


@pytest.mark.parametrize(("name", "parser"), [("default", None), ("deep", "kimi_k2")])
def test_named_templates(parsers, name, parser):
    named = {"default": TEMPLATES["Kimi-K2-Instruct"], "deep": KIMI}
    assert parsers(named, "--hf-chat-template-name", name, vocabulary=KIMI)[0] == parser


def test_a_template_that_refuses_the_trial_prompts_leaves_sglangs_choice(parsers):
    assert parsers("{{ raise_exception('no system message') }}" + KIMI) == RIGHT["Kimi-K2.5"]


def test_a_models_own_default_survives(parsers):
    # As arg_groups/model_overrides/ leaves it, which runs before the parsers are resolved.
    assert parsers(KIMI, declared={"reasoning_parser": "inkling"}) == ("inkling", "kimi_k2")


def test_deepseek_without_a_template_is_read_from_its_architecture(parsers):
    shape = tiny.SHAPE | tiny.MLA | tiny.EXPERTS
    config = DeepseekV3Config(**shape, architectures=["DeepseekV3ForCausalLM"])
    assert parsers(None, config=config, vocabulary=KIMI) == ("deepseek-v3", "deepseekv32")


def test_the_log_gives_the_choice_and_the_reason_and_no_discarded_guess(parsers, capsys):
    parsers(TEMPLATES["Kimi-K2-Instruct"])
    log = capsys.readouterr().err.splitlines()
    assert [line.partition("] ")[2] for line in log if "parser" in line] == [
        "Using --reasoning-parser none: the chat template resembles kimi_k2, but its prompts show "
        "no thinking.",
        "Using --tool-call-parser kimi_k2: it reads back the tool call that the chat template "
        "writes.",
    ]


def test_a_format_that_no_parser_reads_gets_one_line_and_no_complaints(parsers, capsys):
    parsers(TEMPLATES["Seed-OSS"], "--reasoning-parser", "none")
    (line,) = capsys.readouterr().err.splitlines()
    assert "--tool-call-parser none: no parser reads the tool call" in line


def test_a_template_that_only_describes_its_calls_leaves_sglangs_choice(parsers):
    described = TEMPLATES["Seed-OSS"].replace("m.tool_calls or []", "[]")
    assert parsers(described)[1] == "qwen3_coder"
