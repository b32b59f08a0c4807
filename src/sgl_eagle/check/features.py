"""A forced tool call and a JSON schema: what is asked, and the verdicts on what came back.

A job that uses neither is fit to run without them, so a fault here warns and never fails.
"""

import json
from collections.abc import Callable
from typing import Any

from sgl_eagle.check.evidence import Attempt, Evidence
from sgl_eagle.check.report import SEE_LOG, Verdict, quote
from sgl_eagle.check.tags import tags_in
from sgl_eagle.client.replies import OUT_OF_TIME, Reply

# The question mentions neither JSON nor a tool, so only a server that enforces them gives them.
QUESTION = "What is the capital of France?"
TOOL = "look_up_city"
# With so few values, even a weak model ends soon.
_CITIES = ["Paris", "Rome"]
_VALID = [{"city": city} for city in _CITIES]
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": _CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
_FUNCTION = {"name": TOOL, "description": "Look up a city.", "parameters": _SCHEMA, "strict": True}
# What each check adds to its request.
FEATURES: dict[str, dict[str, Any]] = {
    "tools": {
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": "required",  # llama.cpp cannot force a tool by name.
        "parallel_tool_calls": False,
    },
    "schema": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "capital", "schema": _SCHEMA, "strict": True},
        }
    },
}

_MAX_WHITE_SPACE = 64
_FIX_GRAMMAR = (
    "Serve with a grammar backend (in SGLang, --grammar-backend xgrammar), and have any proxy pass "
    "on `{field}`."
)


def judge_features(evidence: Evidence) -> dict[str, Verdict]:
    if not evidence.attempts:
        return {}
    return {
        "tools": _judge(evidence, "tools", _tool_fault, "a forced call came as `tool_calls`"),
        "schema": _judge(evidence, "schema", _schema_fault, "the answer fits its JSON schema"),
    }


def _judge(
    evidence: Evidence,
    feature: str,
    fault_of: Callable[[Attempt, Evidence], tuple[str, str] | None],
    success: str,
) -> Verdict:
    attempts = [each for each in evidence.attempts if each.feature == feature]
    ended = [each for each in attempts if each.reply.finish not in ("length", OUT_OF_TIME)]
    faults = [
        (each, fault)
        for each in ended
        if (fault := _request_fault(each, evidence) or fault_of(each, evidence))
    ]
    if faults:
        detail, fix = faults[0][1]
        return Verdict("warn", f"{_ways([each for each, _ in faults])}, {detail}", fix)
    if ended:
        return Verdict("ok", f"{success}, {_ways(ended)}")
    if any(_runs_on(each.reply) for each in attempts):
        fix = "Bound it in the grammar (in SGLang, --constrained-json-disable-any-whitespace)."
        return Verdict("warn", "the JSON ran on in white space until it was cut off", fix)
    if any(each.reply.finish == OUT_OF_TIME for each in attempts):
        return Verdict("skip", "no reply ended within the time limit", "Raise --timeout.")
    detail = f"no reply ended within the limit of {evidence.max_tokens} tokens"
    return Verdict("skip", detail, f"Raise {evidence.token_limit}.")


def _runs_on(reply: Reply) -> bool:
    """JSON allows any amount of white space, and a model can lose itself in it."""
    return len(reply.content) - len(reply.content.rstrip()) > _MAX_WHITE_SPACE


def _ways(attempts: list[Attempt]) -> str:
    return " and ".join("streamed" if each.is_streamed else "whole" for each in attempts)


def _request_fault(attempt: Attempt, evidence: Evidence) -> tuple[str, str] | None:
    if error := attempt.error:
        if not 400 <= (error.status or 0) < 500:
            return f"the request broke: {error}", SEE_LOG
        needs = "tools" if attempt.feature == "tools" else "structured output"
        fix = f"If your job needs {needs}, correct what the server names."
        return f"the request was refused: {error}", fix
    if attempt.reply.finish not in ("stop", "tool_calls"):
        return f"the reply ended with the finish reason {attempt.reply.finish!r}", SEE_LOG
    return None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _tool_parser_fix(evidence: Evidence) -> str:
    if evidence.served.engine == "llamacpp":  # llama.cpp derives its parser from the chat template.
        return "Restart the server with --jinja and a chat template that has tools."
    now = f" It now uses {evidence.tool_parser}." if evidence.tool_parser else ""
    return f"Restart the server with the --tool-call-parser for this model's chat template.{now}"


def _thinking_fault(reply: Reply, wanted: str, parsers: str) -> tuple[str, str] | None:
    """A grammar binds only the answer, so a server must tell where the thinking ends."""
    fix = f"Restart the server with the {parsers} for this model's chat template."
    if tags_in(reply.content):
        return f"thinking is in `content` in place of {wanted}: {quote(reply.content)}", fix
    if reply.thoughts and not reply.content.strip():
        return f"all the text is reasoning, in place of {wanted}: {quote(reply.reasoning)}", fix
    return None


def _tool_fault(attempt: Attempt, evidence: Evidence) -> tuple[str, str] | None:
    content, fix = attempt.reply.content, _FIX_GRAMMAR.format(field="tool_choice")
    for name, arguments in attempt.calls:
        if name != TOOL:
            return f"the call names {quote(name)}, and only {TOOL} was offered", fix
        if arguments not in _VALID:
            return f"the call's arguments break its schema: {quote(str(arguments))}", fix
    if attempt.calls:
        return None
    if fault := _thinking_fault(attempt.reply, "a forced call", "reasoning and tool parsers"):
        return fault
    is_json = isinstance(_parsed(content), dict | list)
    if is_json or TOOL in content:
        found = f"raw {'JSON' if is_json else 'text'} in `content`, with no `tool_calls`"
        return f"a forced call came as {found}: {quote(content)}", _tool_parser_fix(evidence)
    return f"`tool_choice` was ignored, and no call came: {quote(content)}", fix


def _schema_fault(attempt: Attempt, _: Evidence) -> tuple[str, str] | None:
    content = attempt.reply.content
    if _parsed(content) in _VALID:
        return None
    return _thinking_fault(attempt.reply, "JSON", "reasoning parser") or (
        f"the answer breaks its JSON schema: {quote(content)}",
        _FIX_GRAMMAR.format(field="response_format"),
    )
