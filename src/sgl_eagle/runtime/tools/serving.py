"""The tools' part in a chat request, from its messages to its grammar."""

import contextlib
import itertools
import logging
from typing import Any

from sglang.srt.entrypoints.openai.protocol import JSON_RESPONSE_FORMATS
from sglang.srt.function_call.function_call_parser import FunctionCallParser

from sgl_eagle.runtime.tools.grammars import grammar_of_calls

logger = logging.getLogger(__name__)

# The handlers of all APIs in a process share a tokenizer manager, so it is checked only once.
_checked_managers: set[Any] = set()


def warn_if_tools_are_ignored(handler: Any, request: Any, rendered: Any) -> None:
    """Render the first request that has tools once more, without them."""
    manager = handler.tokenizer_manager
    if manager in _checked_managers or request.input_ids is not None or handler.chat_encoding_spec:
        return
    _checked_managers.add(manager)
    # SGLang's own conversation templates have no place for tools.
    ignored = handler.template_manager.chat_template_name is not None
    if not ignored:
        with contextlib.suppress(ValueError):  # The template cannot do without them.
            bare = handler._apply_jinja_template(request, None, manager.model_config.is_multimodal)
            ignored = bare.prompt_ids == rendered.prompt_ids
    if ignored:
        logger.warning(
            "The chat template ignores `tools`, so the model never sees them and calls one only "
            "when `tool_choice` forces it. Serve a model that was trained for tools, or pass a "
            "--chat-template that writes them. This is logged once."
        )


def allow_calls_beside_json(handler: Any, request: Any, rendered: Any, wants_json: bool) -> None:
    """Set `rendered.call_grammar` if the model is to choose between calls and a JSON answer.

    `wants_json` is for Responses, whose format is not in the chat request that it builds.
    """
    wants_json |= getattr(request.response_format, "type", None) in JSON_RESPONSE_FORMATS
    tools, manager = handler._effective_tools(request), handler.tokenizer_manager
    if not (wants_json and tools and request.tool_choice == "auto" and handler.tool_call_parser):
        return
    if manager.config_value("grammar_backend") != "xgrammar" or _frames_json(handler, rendered):
        return
    parser = FunctionCallParser(tools, handler.tool_call_parser, tokenizer=manager.tokenizer)
    rendered.call_grammar = grammar_of_calls(parser, request.parallel_tool_calls)
    if rendered.call_grammar is not None:
        rendered.tool_call_constraint = None


def _frames_json(handler: Any, rendered: Any) -> bool:
    """Whether SGLang has its own way to ask this family for JSON."""
    adapter, detector = handler._encoding_adapter, handler._reasoning_detector
    return bool(
        rendered.uses_response_template
        or (adapter and adapter.renders_response_format)
        or (detector and detector.get_answer_frame())
    )


def name_calls_for_kimi(messages: list[Any]) -> None:
    """Kimi's template writes a call's id and not its name, and Responses gives random ids."""
    renamed: dict[str, str] = {}
    numbers = itertools.count()
    for message in messages:
        if message.role == "assistant":
            for call in message.tool_calls or ():
                renamed[call.id] = f"functions.{call.function.name}:{next(numbers)}"
                call.id = renamed[call.id]
        elif message.role == "tool":
            message.tool_call_id = renamed.get(message.tool_call_id, message.tool_call_id)
