"""SGLang refuses some requests that OpenAI documents, and answers some as its SDK cannot read."""

from sgl_eagle.patching import (
    Append,
    InsertAfter,
    Patch,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
)

PROTOCOL = "srt/entrypoints/openai/protocol.py"
COMPLETIONS = "srt/entrypoints/openai/serving_completions.py"
CHAT = "srt/entrypoints/openai/serving_chat.py"
RESPONSES = "srt/entrypoints/openai/serving_responses.py"

PATCH = Patch(
    purpose="Accept nulls, score a prompt alone, and stream choices and failures as OpenAI does",
    versions="==1.0.1",
    upstream="not submitted",
    edits=(
        Prepend(file=PROTOCOL, code="from sgl_eagle.runtime.api.fields import without_nulls"),
        *(
            Append(
                file=PROTOCOL,
                scope=request,
                code='_without_nulls = model_validator(mode="before")(staticmethod(without_nulls))',
            )
            for request in ("CompletionRequest", "ChatCompletionRequest", "ResponsesRequest")
        ),
        *(
            Prepend(file=file, code="from sgl_eagle.runtime.api import replies")
            for file in (COMPLETIONS, CHAT, RESPONSES)
        ),
        # Harnesses score a text with `echo`, `logprobs` and `max_tokens: 0`.
        ReplaceStatement(
            file=PROTOCOL,
            scope="CompletionRequest.validate_max_tokens_positive",
            anchor="if v is not None and v <= 0: ...",
            code="""
                if v < 0:
                    raise ValueError("max_tokens must be at least 0")
            """,
        ),
        *(
            InsertAfter(
                file=COMPLETIONS,
                anchor=f'text = {output}["text"]',
                code=f"""
                    if request.max_tokens == 0:
                        replies.drop_output_logprobs({output}["meta_info"])
                """,
            )
            for output in ("content", "ret_item")
        ),
        # Its warning, that `echo` and `logprobs` do not work together, is false.
        ReplaceStatement(
            file=COMPLETIONS,
            anchor="if request.echo and request.logprobs is not None: ...",
            code="pass",
        ),
        # `logprobs: 0` asks for each token's own logprob.
        *(
            ReplaceExpression(
                file=COMPLETIONS,
                anchor=f"{echo} and request.logprobs",
                code=f"{echo} and request.logprobs is not None",
            )
            for echo in ("request.echo", "is_first_chunk and request.echo", "echo")
        ),
        InsertAfter(
            file=CHAT,
            scope="OpenAIServingChat._generate_chat_stream",
            anchor="stream = self.tokenizer_manager.generate_request(...)",
            code="""
                if request.n > 1:
                    stream = replies.starting_in_order(stream)
            """,
        ),
        ReplaceExpression(
            file=RESPONSES,
            scope="OpenAIServingResponses._responses_stream_generator_non_harmony",
            anchor='"server_error"',
            code="replies.failure_code(e, completion_tokens)",
        ),
    ),
)
