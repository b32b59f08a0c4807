"""A streamed chat drops the logprobs of a step that adds no text, such as a stop token's.

Which tokens share a step depends on speculation, so the entries did too.
"""

from sgl_eagle.patching import Patch, ReplaceExpression

PATCH = Patch(
    purpose="Stream one logprob entry per token, as the whole response has",
    versions=">=0.5.23,<=1.0.1",
    upstream="not submitted; upstream sends them only when a parser is active",
    edits=(
        ReplaceExpression(
            file="srt/entrypoints/openai/serving_chat.py",
            scope="OpenAIServingChat._generate_stream_content",
            anchor="remaining_logprobs is not None and (self.reasoning_parser or ...)",
            code="remaining_logprobs is not None",
        ),
    ),
)
