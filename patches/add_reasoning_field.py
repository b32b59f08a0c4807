"""vLLM calls the field `reasoning`. A client written for it reads nothing from SGLang, silently."""

from sgl_eagle.patching import AddArgument, Append, InsertAfter, Patch, Prepend, ReplaceExpression

PROTOCOL = "srt/entrypoints/openai/protocol.py"
EVENTS = "srt/entrypoints/openai/sse_utils.py"

PATCH = Patch(
    purpose="Send `reasoning` beside `reasoning_content`, and accept either",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(file=PROTOCOL, code="from sgl_eagle.runtime.reasoning import alias"),
        *(
            InsertAfter(
                file=PROTOCOL,
                scope=f"{message}._serialize",
                anchor="data = handler(self)",
                code="alias.add_reasoning_alias(data)",
            )
            for message in ("ChatMessage", "DeltaMessage")
        ),
        # Most streamed events are msgspec structs, which bypass the pydantic serializers.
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
                    alias.read_reasoning_alias(self)
            """,
        ),
    ),
)
