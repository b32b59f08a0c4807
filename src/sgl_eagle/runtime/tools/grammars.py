"""Grammars for what OpenAI's and Anthropic's APIs promise of tool calls, and SGLang's do not."""

import json
from typing import Any

from sglang.srt.constrained.json_schema_validation import validate_xgrammar_json_schema
from sglang.srt.entrypoints.openai.protocol import ToolChoice
from sglang.srt.runtime_context import get_serving
from xgrammar import StructuralTag, StructuralTagItem
from xgrammar.structural_tag import JSONSchemaFormat, OrFormat

_NO_PARAMETERS = {"type": "object", "properties": {}}


def _moved(schema: Any, root: str) -> Any:
    """The schema as it must read at `root`, inside another."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved


def schema_of_calls(tools: list[Any], tool_choice: Any, parallel_tool_calls: bool) -> Any:
    """Forced calls as JSON. Each tool keeps its own references, which SGLang's schema pools."""
    named = tool_choice.function.name if isinstance(tool_choice, ToolChoice) else None
    calls: list[Any] = []
    definitions = {}
    for function in (tool.function for tool in tools if named in (None, tool.function.name)):
        key = f"tool{len(calls)}"
        root = f"#/$defs/{key}"
        definitions[key] = _moved(function.parameters or _NO_PARAMETERS, root)
        fields = {"name": {"enum": [function.name]}, "parameters": {"$ref": root}}
        calls.append(
            {
                "type": "object",
                "properties": fields,
                "required": list(fields),
                "additionalProperties": False,
            }
        )
    limit = {} if parallel_tool_calls and not named else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions} | limit


def _from_legacy(legacy: Any, parallel: bool) -> Any:
    items = [
        StructuralTagItem(begin=each.begin, schema=json.dumps(each.schema_), end=each.end)
        for each in legacy.structures
    ]
    tag: Any = StructuralTag.from_legacy_structural_tag(items, legacy.triggers)
    tag.format.at_least_one = legacy.at_least_one
    tag.format.stop_after_first = not parallel
    return tag


def narrow_legacy_tag(
    legacy: Any, tools: list[Any], tool_choice: Any, parallel: bool, is_xgrammar: bool
) -> Any:
    """SGLang's tag admits any number of calls to any of the tools. It lists them in order."""
    if isinstance(tool_choice, ToolChoice):
        names = [tool.function.name for tool in tools]
        legacy.structures = [legacy.structures[names.index(tool_choice.function.name)]]
    return _from_legacy(legacy, parallel) if is_xgrammar and not parallel else legacy


def grammar_of_calls(parser: Any, parallel: bool) -> Any:
    """One or more calls in the model's own format, or None if SGLang has no grammar for that."""
    if not parser.detector.supports_structural_tag():
        return None
    tag = parser.detector.get_structural_tag(
        tools=parser.structural_tag_tools(), tool_choice="required", parallel_tool_calls=parallel
    ) or _from_legacy(parser.get_legacy_structural_tag(at_least_one=True), parallel)
    return tag.format


def calls_or_json(calls: Any, schema: Any, max_whitespace: int | None) -> str:
    validate_xgrammar_json_schema(schema)
    answer = JSONSchemaFormat(json_schema=schema, max_whitespace_cnt=max_whitespace)
    return StructuralTag(format=OrFormat(elements=[answer, calls])).model_dump_json(by_alias=True)


def admit_calls(calls: Any, sampling_params: dict[str, Any]) -> None:
    """Widen the request's JSON schema, so that the model may call a tool before it answers."""
    schema = json.loads(sampling_params.pop("json_schema"))
    max_whitespace = get_serving().constrained_json_max_whitespace_cnt
    sampling_params["structural_tag"] = calls_or_json(calls, schema, max_whitespace)
