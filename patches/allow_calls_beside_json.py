"""An agent offers tools and asks for a JSON answer in one request. SGLang binds the output to the
answer's schema, so that no tool is ever called, or refuses the request."""

from sgl_eagle.patching import Append, InsertAfter, Patch

CHAT = "srt/entrypoints/openai/serving_chat.py"

PATCH = Patch(
    purpose="Let the model call a tool when the request also asks for a JSON answer",
    versions="==1.0.1",
    upstream="not submitted; upstream does it for a few models",
    edits=(
        Append(
            file="srt/entrypoints/openai/protocol.py",
            scope="MessageProcessingResult",
            code="call_grammar: Any = None",
        ),
        InsertAfter(
            file=CHAT,
            scope="OpenAIServingChat._process_messages",
            anchor="result.tool_call_constraint = tool_call_constraint",
            code="""
                from sgl_eagle.runtime.tools.serving import allow_calls_beside_json

                allow_calls_beside_json(self, request, result, output_constrained)
            """,
        ),
        *(
            InsertAfter(
                file=file,
                anchor="set_request_reasoning_end_token_ids(...)",
                code="""
                    from sgl_eagle.runtime.tools.grammars import admit_calls

                    if processed_messages.call_grammar is not None:
                        admit_calls(processed_messages.call_grammar, sampling_params)
                """,
            )
            for file in (CHAT, "srt/entrypoints/openai/serving_responses.py")
        ),
    ),
)
