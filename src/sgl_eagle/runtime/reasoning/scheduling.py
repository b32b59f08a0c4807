"""The scheduler's side of a request whose prompt leaves it to the model whether to think."""

from typing import Any

from sgl_eagle.runtime.adapter import count_as_reasoning

# The custom sampling parameter that marks such a request. Its value is the opening tag.
OPENING_TAG = "__sgl_eagle_opening_tag"


def opening_tag(request: Any) -> str | None:
    parameters = request.sampling_params.custom_params
    tag = parameters.get(OPENING_TAG) if isinstance(parameters, dict) else None
    return tag if isinstance(tag, str) and request.tokenizer is not None else None


def count_reasoning(request: Any, tag: str, model_config: Any) -> None:
    """Count the newest tokens as the parser will read them: as reasoning only after `tag`."""
    output = request.output_ids
    while not request.reasoning_tokens and not request._is_reasoning_over:
        if request.reasoning_read == len(output):
            return
        piece = request.tokenizer.decode(
            [output[request.reasoning_read]], skip_special_tokens=False
        )
        request.reasoning_read += 1
        text = request.reasoning_opening = (request.reasoning_opening + piece).lstrip()
        if text.startswith(tag) and model_config.think_end_ids:
            request.reasoning_tokens = request.reasoning_read
        elif not tag.startswith(text):
            request._is_reasoning_over = True
    if not request._is_reasoning_over:
        count_as_reasoning(request, list(output[request.reasoning_read :]), model_config)
        request.reasoning_read = len(output)


def let_grammar_start_at_once(request: Any, backend: Any) -> None:
    """Admit the opening tag or the grammar's first token.

    SGLang's grammar waits for the closing tag, so it never binds a reply that skips thinking.
    """
    grammar, tag = request.grammar, opening_tag(request)
    if tag is None or not request.require_reasoning or grammar.enable_token_filter:
        return
    ids = request.tokenizer.encode(tag, add_special_tokens=False)
    if len(ids) == 1 and grammar.grammar is not None and backend.is_support_token_filter:
        grammar.think_start_id = ids[0]
        grammar.maybe_init_reasoning(True)
