"""vLLM calls the field `reasoning`. A client written for it reads nothing from SGLang, silently."""

from sgl_eagle.patching import AddArgument, Append, InsertAfter, Patch, ReplaceExpression

PROTOCOL = "srt/entrypoints/openai/protocol.py"
EVENTS = "srt/entrypoints/openai/sse_utils.py"

PATCH = Patch(
    purpose="Send `reasoning` beside `reasoning_content`, and accept either",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        *(
            InsertAfter(
                file=PROTOCOL,
                scope=f"{message}._serialize",
                anchor="data = handler(self)",
                code="""
                    if "reasoning_content" in data:
                        data["reasoning"] = data["reasoning_content"]
                """,
            )
            for message in ("ChatMessage", "DeltaMessage")
        ),
        # Most streamed events bypass those models.
        Append(
            file=EVENTS,
            scope="StreamDelta",
            code="reasoning: Union[Optional[str], msgspec.UnsetType] = msgspec.UNSET",
        ),
        AddArgument(file=EVENTS, anchor="StreamDelta(...)", code="reasoning=reasoning_content"),
        ReplaceExpression(
            versions=">=1",
            file=PROTOCOL,
            scope="ChatCompletionMessageGenericParam._reasoning_alias",
            anchor='data.get("reasoning_content") is None',
            code='data.get("reasoning_content") in (None, "")',
        ),
        Append(
            versions="<1",
            file=PROTOCOL,
            scope="ChatCompletionMessageGenericParam",
            code="""
                reasoning: Any = Field(default=None, exclude=True)

                def model_post_init(self, _context):
                    if self.role == "assistant" and isinstance(self.reasoning, str):
                        self.reasoning_content = self.reasoning_content or self.reasoning
            """,
        ),
    ),
)
