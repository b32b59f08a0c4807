"""The parsers of a server started without --reasoning-parser or --tool-call-parser."""

import functools
import json
import logging
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.entrypoints.openai.chat_encoding import resolve_chat_encoding_spec
from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser import template_detection as stock
from sglang.srt.parser.conversation import get_conv_template_by_model_path

from sgl_eagle.runtime.adapter import warn_of_limits
from sgl_eagle.runtime.reasoning.detection import ParserChoice, Render, choose_reasoning_parser
from sgl_eagle.runtime.tools.detection import TOOL, choose_tool_call_parser

logger = logging.getLogger(__name__)

_FIELDS = ("reasoning_parser", "tool_call_parser")


def resolve_parsers(server_args: Any) -> None:
    """Wraps SGLang's detection: no flag means `auto`, and `none` means no parser."""
    declare = functools.partial(declare_resolution, server_args, __name__)
    # Some architectures have default parsers, which SGLang sets only while the field is None.
    declare(**stock._architecture_parser_defaults(server_args))
    given = resolving_view(server_args)
    if not given.skip_tokenizer_init and model_config_of(server_args).is_generation:
        declare(**{field: "auto" for field in _FIELDS if getattr(given, field) is None})
    declare(**{field: "none" for field in _FIELDS if getattr(server_args, field) == "none"})
    stock.resolve_auto_parsers(server_args)
    resolved = resolving_view(server_args)
    declare(**{field: None for field in _FIELDS if getattr(resolved, field) == "none"})
    if resolving_view(server_args).reasoning_parser:
        warn_of_limits("reasoning")


def template_in_use(given: Any, template: Any) -> str | None:
    """The Jinja source that the server will render, which SGLang works out only later."""
    processors = Path(given.tokenizer_path) / "chat_template.json"
    if given.chat_template is None and processors.is_file():
        template = json.loads(processors.read_text()).get("chat_template") or template
    if isinstance(template, dict):
        return template.get(given.hf_chat_template_name) or next(iter(template.values()), None)
    return template


def correct_parsers(
    server_args: Any, tokenizer: Any, features: Any, guesses: dict[str, str | None]
) -> None:
    """Replaces each of SGLang's `guesses`. `features` is its reading of the template, if any."""
    for field, guess in guesses.items():
        choice = _choose(server_args, tokenizer, features, field, guess)
        guesses[field] = choice.parser
        flag = field.replace("_", "-")
        logger.info("Using --%s %s: %s.", flag, choice.parser or "none", choice.reason)


def _choose(
    server_args: Any, tokenizer: Any, features: Any, field: str, guess: str | None
) -> ParserChoice:
    given = resolving_view(server_args)
    if guess == "response_template":
        return ParserChoice(guess, "the tokenizer declares its response format")
    config = model_config_of(server_args).hf_config
    if encoder := resolve_chat_encoding_spec(hf_config=config, tokenizer=tokenizer):
        parser = stock._architecture_auto_parsers(server_args, (field,)).get(field)
        return ParserChoice(parser, f"SGLang writes this architecture's prompts itself ({encoder})")
    name = given.chat_template or get_conv_template_by_model_path(given.model_path)
    if name and not name.endswith(".jinja"):
        # With a parser, SGLang would add a think tag to these prompts.
        return ParserChoice(None, f"the chat template {name} is not Jinja, so it gives no evidence")
    if features is None or tokenizer is None:
        return ParserChoice(guess, "there is no chat template to read")
    render = functools.partial(
        tokenizer.apply_chat_template, chat_template=features.template, tokenize=False
    )
    if field == "tool_call_parser":
        return _try_tool_call_parsers(render, guess, tokenizer)
    has_switch = features.reasoning_config is not None
    return choose_reasoning_parser(render, features.template, guess, has_switch)


def _try_tool_call_parsers(render: Render, guess: str | None, tokenizer: Any) -> ParserChoice:
    # Some parsers copy the whole vocabulary when they are built.
    make_parser = functools.cache(
        functools.partial(FunctionCallParser, [Tool(**TOOL)], tokenizer=tokenizer)
    )
    names = FunctionCallParser.ToolCallParserEnum
    logging.disable(logging.ERROR)  # Parsers complain of each other's formats.
    try:
        return choose_tool_call_parser(render, guess, names, make_parser)
    finally:
        logging.disable(logging.NOTSET)
