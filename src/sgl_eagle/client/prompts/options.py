"""A request's tools, and its other fields that shape the prompt, as the chat API spells them."""

from typing import Any

from sgl_eagle.client.prompts.values import decoded, filled, unexpected

# The chat API's own, then the grammars of SGLang and of vLLM.
_AS_GIVEN = ("reasoning_effort", "verbosity", "regex", "ebnf", "structured_outputs")


def _tool(tool: Any) -> dict[str, Any]:
    tool = decoded(tool, dict, "a tool")
    # Anthropic's functions have the type "custom" or none. A "custom" tool of OpenAI has no schema.
    if tool.get("type") not in (None, "function") and not tool.get("input_schema"):
        raise ValueError(
            f"it has a tool of type {tool['type']!r:.40}, and only functions can be sent"
        )
    if tool.get("function"):
        function = dict(decoded(tool["function"], dict, "a function"))
    else:
        function = {"name": tool.get("name"), "description": tool.get("description")}
        function["parameters"] = tool.get("parameters") or tool.get("input_schema")
        function["strict"] = tool.get("strict")
    if not isinstance(function.get("name") or None, str):
        raise unexpected("a tool with a name", tool)
    if isinstance(function.get("parameters"), str):
        function["parameters"] = decoded(function["parameters"], dict, "a tool's parameters")
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def read_tools(request: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = request.get("tools", request.get("functions", []))
    return list(map(_tool, decoded(tools, list, "a list of tools"))) or None


def _tool_choice(request: dict[str, Any]) -> dict[str, Any]:
    choice = request.get("tool_choice", request.get("function_call"))
    parallel = request.get("parallel_tool_calls")
    if isinstance(choice, str) and choice.startswith("{"):
        choice = decoded(choice, dict, "a tool choice")
    if isinstance(choice, dict) and choice.get("disable_parallel_tool_use"):
        parallel = False
    match choice:
        case None | "auto" | "none" | "required":
            pass
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            choice = {"type": "function", "function": {"name": name}}
        case {"type": "any"} | "any":
            choice = "required"
        case {"type": "auto" | "none" as kind}:
            choice = kind
        case _:
            raise unexpected("a tool choice of auto, none, required or one function", choice)
    return {"tool_choice": choice, "parallel_tool_calls": parallel}


def _object(request: dict[str, Any], name: str) -> dict[str, Any]:
    """An API's settings. A data set may have a column of text with the same name."""
    return value if isinstance(value := request.get(name), dict) else {}


def _response_format(request: dict[str, Any]) -> Any:
    if "response_format" in request:
        return decoded(request["response_format"], dict, "a response format")
    flat = _object(request, "text").get("format") or _object(request, "output_config").get("format")
    match flat or _object(request, "output_format"):
        case {"type": "json_schema", **schema}:
            return {"type": "json_schema", "json_schema": {"name": "response", **schema}}
        case {"type": "json_object"}:
            return {"type": "json_object"}
    return None


def _template_kwargs(request: dict[str, Any]) -> dict[str, Any]:
    given = decoded(request.get("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    thinks = request.get("enable_thinking")
    if kind := _object(request, "thinking").get("type"):
        thinks = kind != "disabled"
    # Templates name the switch either way, so both are set, as SGLang does.
    switches = {"thinking": thinks, "enable_thinking": thinks} if isinstance(thinks, bool) else {}
    return switches | given


def read_options(request: dict[str, Any], has_tools: bool) -> dict[str, Any]:
    options = {
        **(_tool_choice(request) if has_tools else {}),
        "response_format": _response_format(request),
        "chat_template_kwargs": _template_kwargs(request),
        "reasoning_effort": _object(request, "reasoning").get("effort")
        or _object(request, "output_config").get("effort"),
        "verbosity": _object(request, "text").get("verbosity"),
    }
    return filled(options | {name: request[name] for name in _AS_GIVEN if name in request})
