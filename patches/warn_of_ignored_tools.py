"""Many chat templates never read `tools`. The request succeeds, and the model has not seen them."""

from sgl_eagle.patching import InsertAfter, Patch

PATCH = Patch(
    purpose="Warn once when the chat template ignores a request's tools",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        InsertAfter(
            file="srt/entrypoints/openai/serving_chat.py",
            scope="OpenAIServingChat._process_messages",
            anchor="result.tool_call_constraint = tool_call_constraint",
            code="""
                from sgl_eagle.runtime.tools.serving import warn_if_tools_are_ignored

                if tools:
                    warn_if_tools_are_ignored(self, request, result)
            """,
        ),
    ),
)
