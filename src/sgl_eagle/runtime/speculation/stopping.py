"""Where a request stops when one step accepts several tokens."""

from typing import Any


def finish_token_by_token(request: Any, accepted: int) -> None:
    """Stop at the token where plain decoding would have.

    SGLang tries each stop string on the whole run before it looks for an end token, so a later
    match can win over an earlier one. The run is replayed through its one-token check instead.
    """
    run = request.output_ids[-accepted:]
    del request.output_ids[-accepted:]
    grammar = request.grammar
    for count, token in enumerate(run, 1):
        # The grammar has read the whole run, so its end can only be at the last token.
        request.grammar = grammar if count == accepted else None
        request.output_ids.append(token)
        request.update_finish_state()
        if request.finished():
            # The tokens past the stop hold KV slots, which SGLang frees by the output's length.
            request.output_ids.extend(run[count:])
            break
    request.grammar = grammar
