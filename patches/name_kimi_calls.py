"""In a Kimi prompt, only a call's id says which tool was called. The chat handler gives out such
ids, and the Responses handler does not."""

from sgl_eagle.patching import InsertAfter, Patch

PATCH = Patch(
    purpose="Show Kimi its earlier tool calls by name on /v1/responses",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file="srt/entrypoints/openai/serving_responses.py",
            scope="OpenAIServingResponses._make_request",
            anchor="chat_request = ChatCompletionRequest(...)",
            code="""
                from sgl_eagle.runtime.tools.serving import name_calls_for_kimi

                if self.tool_call_parser == "kimi_k2":
                    name_calls_for_kimi(chat_request.messages)
            """,
        ),
    ),
)
