"""From evidence to verdicts. Each check is a pure function, and each failure states its fix."""

from sgl_eagle.check.evidence import Evidence, Exchange
from sgl_eagle.check.features import judge_features
from sgl_eagle.check.report import SEE_LOG, CheckReport, Verdict, quote
from sgl_eagle.check.speculation import accept_length, judge_speculation
from sgl_eagle.check.tags import opens_thinking, parser_for, tags_in, unbalanced
from sgl_eagle.client.http import RequestError
from sgl_eagle.client.replies import OUT_OF_TIME, REASONING_FIELDS, Reply

_FIX_STREAMING = (
    "Ask for whole replies, or serve with sgl-eagle, whose parsers stream the same text."
)


def judge(evidence: Evidence) -> CheckReport:
    checks = {
        "health": _health(evidence),
        "reasoning": _reasoning(evidence),
        "tags": _tags(evidence),
        "answers": _answers(evidence),
        "truncation": _truncation(evidence),
        "streaming": _streaming(evidence),
        **judge_features(evidence),
        "speculation": judge_speculation(evidence),
    }
    return CheckReport(
        evidence.url,
        checks,
        evidence.served.model,
        _fields(evidence),
        accept_length(evidence),
        evidence.speculation.estimated_speedup,
        evidence.speculation.depth_reason,
    )


def judge_error(url: str, error: RequestError) -> CheckReport:
    """The report on a server that could not hold a chat."""
    if error.status in (401, 403):
        fix = "Give the server's key with --api-key or SGL_EAGLE_API_KEY."
    elif error.status is None:
        fix = (
            "Check the address, and that the server is ready. If it is only slow, raise --timeout."
        )
    elif error.status in (200, 404, 405):
        fix = "Check that this is the address of an OpenAI-compatible server, and read its log."
    elif error.status in (400, 422):
        fix = "Correct what the server names. It must serve a chat model with a chat template."
    else:
        fix = SEE_LOG
    return CheckReport(url, {"health": Verdict("fail", str(error), fix)})


def _tally(some: list[Reply], evidence: Evidence) -> str:
    return f"{len(some)} of {len(evidence.replies)} replies"


def _fields(evidence: Evidence) -> list[str]:
    return [name for name in REASONING_FIELDS if any(name in r.thoughts for r in evidence.replies)]


def _names(fields: list[str]) -> str:
    return " and ".join(f"`{name}`" for name in fields) or "no field"


def _parser_fix(evidence: Evidence) -> str:
    served = evidence.served
    if served.engine == "llamacpp":  # llama.cpp derives its parser from the chat template.
        return "Restart the server with --jinja --reasoning-format deepseek."
    name = parser_for(served.model, evidence.rendered, served.engine)
    if name and name != evidence.parser:
        flag = f"--reasoning-parser {name}"
    else:
        flag = "the --reasoning-parser for this model's chat template"
    now = f" It now uses {evidence.parser}." if evidence.parser else ""
    return f"Restart the server with {flag}.{now}"


def _health(evidence: Evidence) -> Verdict:
    if evidence.unhealthy:
        return Verdict("fail", evidence.unhealthy, SEE_LOG)
    replies = evidence.replies
    if odd := [r for r in replies if r.finish not in ("stop", "length", OUT_OF_TIME)]:
        detail = f"{_tally(odd, evidence)} ended with the finish reason {odd[0].finish!r}"
        return Verdict("fail", detail, SEE_LOG)
    return Verdict("ok", f"{evidence.served.model} gave {len(replies)} replies")


def _reasoning(evidence: Evidence) -> Verdict:
    replies, fields = evidence.replies, _fields(evidence)
    if mixed := [r for r in replies if tags_in(r.content) and not r.thoughts]:
        detail = (
            f"thinking is in `content`, and no reasoning field is set, in {_tally(mixed, evidence)}"
        )
        return Verdict("fail", detail, _parser_fix(evidence))
    if not fields:
        return _no_reasoning(evidence)
    if any(len(set(reply.thoughts.values())) > 1 for reply in replies):
        fix = "Find the proxy or patch that sets one of them, and have it copy the other."
        return Verdict("fail", f"{_names(fields)} hold different text", fix)
    if not any(reply.thoughts and reply.content.strip() for reply in replies):
        return Verdict("skip", f"text came under {_names(fields)}, but no answer followed it")
    if unset := [name for name in REASONING_FIELDS if name not in fields]:
        detail = f"separated, under {_names(fields)} only: {_names(unset)} stays empty"
        return Verdict("warn", detail, f"Have your client read {_names(fields)}.")
    return Verdict("ok", f"separated, under {_names(fields)}")


def _no_reasoning(evidence: Evidence) -> Verdict:
    """With no think tag and no reasoning field, only the prompt can show that text is thinking."""
    written = [reply for reply in evidence.replies if not reply.blank]
    finished = any(reply.finished for reply in written)
    if written and opens_thinking(evidence.rendered):
        if evidence.parser and finished:
            detail = f"the prompt opens a think block, but {evidence.parser} found nothing in it"
            return Verdict("warn", detail, "Check again with a --prompt that needs thought.")
        detail = (
            "thinking is in `content`: the prompt opens a think block, and no reasoning field is "
            f"set: {quote(written[0].content)}"
        )
        return Verdict("fail", detail, _parser_fix(evidence))
    if not finished:
        return Verdict("skip", "none seen, but no reply got far enough to rule it out")
    return Verdict("ok", "none: the model does not think on these requests")


def _tags(evidence: Evidence) -> Verdict:
    replies = evidence.replies
    in_content = [(r, "`content`", r.content) for r in replies]
    in_reasoning = [(r, "the reasoning", r.reasoning) for r in replies]
    for reply, where, text in in_content + in_reasoning:
        if tags := tags_in(text):
            # A reply that was cut off may have been about to close its block.
            kind = "unbalanced" if reply.finished and unbalanced(text) else "leaked"
            detail = f"{kind} {' '.join(tags)} in {where}: {quote(text, text.find(tags[0]))}"
            return Verdict("fail", detail, _parser_fix(evidence))
    return Verdict("ok", "no think tag or channel token in any text")


def _answers(evidence: Evidence) -> Verdict:
    finished = [reply for reply in evidence.replies if reply.finished]
    if not finished:
        return Verdict("skip", "no reply finished")
    empty = [reply for reply in finished if not reply.content.strip()]
    if not empty:
        return Verdict("ok", "every finished reply has an answer")
    detail = f"empty `content` in {_tally(empty, evidence)}"
    swallowed = next((reply.reasoning for reply in empty if reply.thoughts), None)
    if swallowed is None:
        fix = "The model stops at once. Check its weights, chat template and stop tokens."
        return Verdict("fail", detail, fix)
    if opens_thinking(evidence.rendered):
        fix = f"The parser never saw the think block end. {_parser_fix(evidence)}"
    elif evidence.served.engine == "llamacpp":
        fix = "If the model does not think, restart with --reasoning-format none."
    else:
        fix = (
            f"The parser{f' {evidence.parser}' if evidence.parser else ''} takes the answer for "
            "thinking. If the model does not think, restart with no --reasoning-parser "
            "(on sgl-eagle, with --reasoning-parser none)."
        )
    return Verdict("fail", f"{detail}; all the text is reasoning: {quote(swallowed)}", fix)


def _truncation(evidence: Evidence) -> Verdict:
    cut = [reply for reply in evidence.replies if reply.finish in ("length", OUT_OF_TIME)]
    late = any(each.whole is None for each in evidence.exchanges)
    if not cut and not late:
        return Verdict("ok", f"no reply reached the limit of {evidence.max_tokens} tokens")
    if not cut:
        return Verdict("warn", "a whole reply did not come in time", "Raise --timeout.")
    if any(reply.finish == OUT_OF_TIME for reply in cut):
        limit, fix = "the time limit", "Raise --timeout, or check when the server is less busy."
    else:
        limit, fix = f"the limit of {evidence.max_tokens} tokens", f"Raise {evidence.token_limit}."
    detail = f"{_tally(cut, evidence)} were cut off by {limit}"
    if thinking := sum(bool(reply.thoughts) and not reply.content.strip() for reply in cut):
        detail += f", {thinking} of them while thinking"
    if any(reply.finished for reply in evidence.replies):
        return Verdict("warn", detail, fix)
    return Verdict("fail", detail, f"{fix} If no reply ever ends, check the model's stop tokens.")


def _parts(reply: Reply) -> tuple[str, str]:
    """Servers trim the white space around a think block in whole replies, but not in streams."""
    return reply.reasoning.strip(), reply.content.strip()


def _agree(streamed: Reply, whole: Reply) -> bool:
    pairs = zip(_parts(streamed), _parts(whole), strict=True)
    if streamed.finish == OUT_OF_TIME:
        return all(a.startswith(b) or b.startswith(a) for a, b in pairs)
    return all(a == b for a, b in pairs)


def _same_output(streamed: Reply, whole: Reply) -> bool:
    """Whether the model is known to have written the same both times."""
    if not (streamed.finished and whole.finished):
        return False  # A parser may be holding back what could become a tag.
    if streamed.token_ids and streamed.token_ids == whole.token_ids:
        return True
    return "".join("".join(_parts(streamed)).split()) == "".join("".join(_parts(whole)).split())


def _difference(streamed: Reply, whole: Reply) -> str:
    parts = zip(("the reasoning", "`content`"), _parts(streamed), _parts(whole), strict=True)
    name, a, b = next(part for part in parts if part[1] != part[2])
    at = next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
    return f"{name} is {quote(a, at)} streamed and {quote(b, at)} whole"


def _comparable(exchanges: list[Exchange]) -> list[tuple[Reply, Reply]]:
    pairs = [(each.streamed, each.whole) for each in exchanges if each.whole is not None]
    return [(s, w) for s, w in pairs if not any(r.blank and not r.finished for r in (s, w))]


def _streaming(evidence: Evidence) -> Verdict:
    """GPU kernels are not batch-invariant, so different text alone is no fault."""
    pairs = _comparable(evidence.exchanges)
    if not pairs:
        return Verdict("skip", "no prompt got text both ways")
    differing = [pair for pair in pairs if not _agree(*pair)]
    for pair in differing:
        if _same_output(*pair):
            return Verdict("fail", f"from the same output, {_difference(*pair)}", _FIX_STREAMING)
    # One pair can differ because the model chose to think only once. All of them cannot.
    if all(s.thoughts.keys() != w.thoughts.keys() for s, w in pairs):
        streamed, whole = (_names(list(reply.thoughts)) for reply in pairs[0])
        detail = f"reasoning comes under {streamed} streamed and {whole} whole"
        return Verdict("fail", detail, _FIX_STREAMING)
    if not differing:
        return Verdict(
            "ok", f"streamed equals whole for {len(pairs)} prompt{'s' * (len(pairs) > 1)}"
        )
    detail = (
        f"the text differs for {len(differing)} of {len(pairs)} prompts, as rounding on a GPU can "
        f"cause: {_difference(*differing[0])}"
    )
    return Verdict("warn", detail)
