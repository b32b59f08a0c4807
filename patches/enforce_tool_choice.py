"""A named tool is called exactly once, and `parallel_tool_calls: false` allows one call at most.
For many models SGLang's grammars ignore the name and the number, or break a tool's `$ref`s."""

from sgl_eagle.patching import (
    Append,
    InsertAfter,
    Patch,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
)

PARSER = "srt/function_call/function_call_parser.py"
CONSTRAINT = "FunctionCallParser.get_structure_constraint"

PATCH = Patch(
    purpose="Hold the model to a named tool, and to one call when asked",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file=PARSER,
            scope=CONSTRAINT,
            anchor="if isinstance(self.detector, ResponseTemplateToolDetector): ...",
            code="""
                parallel_tool_calls = parallel_tool_calls and isinstance(tool_choice, str)
                if allow_auto_structural_tag and not parallel_tool_calls:
                    should_constrain_auto = tool_choice == "auto"
            """,
        ),
        InsertAfter(
            file=PARSER,
            scope=CONSTRAINT,
            anchor="tag = self.get_legacy_structural_tag(...)",
            code="""
                tag = grammars.narrow_legacy_tag(
                    tag, self.tools, tool_choice, parallel_tool_calls, allow_auto_structural_tag
                )
            """,
        ),
        # Where the model's own format has no grammar.
        *(
            edit
            for file in (PARSER, "srt/entrypoints/openai/serving_chat.py")
            for edit in (
                Prepend(file=file, code="from sgl_eagle.runtime.tools import grammars"),
                ReplaceExpression(
                    file=file, anchor="get_json_schema_constraint", code="grammars.schema_of_calls"
                ),
            )
        ),
        # Each tool has its own schema in this tag, so equal names in their $defs do no harm.
        ReplaceStatement(file=PARSER, anchor="_get_tool_schema_defs(self.tools)", code="pass"),
        # SGLang's own grammar leaves out the tag that opens the calls, which its parser needs.
        Append(
            file="srt/function_call/deepseekv31_detector.py",
            scope="DeepSeekV31Detector",
            code="""
                def get_structural_tag_name(self):
                    return "deepseek_v3_1"
            """,
        ),
    ),
)
