"""With no tool-call parser, SGLang's chat handler forces a call and then leaves it in `content`.
Its readers of such calls also disagree, streamed and whole."""

from sgl_eagle.patching import Patch, Prepend, ReplaceExpression, ReplaceStatement, SwapImport

CHAT = "srt/entrypoints/openai/serving_chat.py"
RESPONSES = "srt/entrypoints/openai/serving_responses.py"

PATCH = Patch(
    purpose="Return a forced tool call as one with any model, the same streamed and whole",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        *(
            edit
            for file in (CHAT, RESPONSES)
            for edit in (
                Prepend(file=file, code="from sgl_eagle.runtime.tools import forced"),
                SwapImport(
                    file=file,
                    module="sglang.srt.function_call.json_array_parser",
                    to="sgl_eagle.runtime.tools.forced",
                ),
            )
        ),
        Prepend(
            file=CHAT,
            scope="OpenAIServingChat._tool_call_parsing_active",
            code="""
                if not self.tool_call_parser:
                    return forced.is_forced(request.tool_choice)
            """,
        ),
        ReplaceStatement(
            file=CHAT,
            scope="OpenAIServingChat._process_tool_calls",
            anchor="if is_required: ...",
            code="""
                if is_required:
                    return forced.read_for_chat(self, text, finish_reason, history_tool_calls_cnt)
            """,
        ),
        ReplaceExpression(
            file=RESPONSES,
            scope="OpenAIServingResponses._parse_text_output",
            anchor="self._parse_required_tool_json(content)",
            code="forced.read_for_responses(content)",
        ),
    ),
)
