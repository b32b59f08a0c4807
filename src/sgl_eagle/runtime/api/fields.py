"""Request fields that SGLang refuses though they are valid, or fails on with status 500."""

from typing import Any

# OpenAI's reference makes these nullable, and its SDK sends a `None` as null.
_NULLABLE = {
    "echo",
    "frequency_penalty",
    "logprobs",
    "max_tokens",
    "n",
    "presence_penalty",
    "service_tier",
    "stream",
    "temperature",
    "top_p",
}
_PER_PROMPT = (
    "sampling_params",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
    "return_sampling_mask",
    "sampling_logprobs_mode",
)


def without_nulls(body: Any) -> Any:
    """A null means the field's default."""
    if not isinstance(body, dict):
        return body
    return {
        name: value for name, value in body.items() if value is not None or name not in _NULLABLE
    }


def check_per_prompt_lists(request: Any) -> None:
    """Raises ValueError, which SGLang answers with status 400."""
    for name in _PER_PROMPT:
        values = getattr(request, name)
        if not isinstance(values, list):
            continue
        if name == "token_ids_logprob" and not (values and isinstance(values[0], list)):
            continue  # One list of ids serves every prompt.
        if len(values) < request.batch_size:
            raise ValueError(
                f"{name} is a list of {len(values)}, for {request.batch_size} prompt(s). "
                "Give one value for each prompt, or one for all without a list."
            )
    if request.is_single and isinstance(request.sampling_params, list):
        if len(request.sampling_params) > 1:
            raise ValueError("sampling_params is a list of several, but there is one prompt.")
        (request.sampling_params,) = request.sampling_params
