"""The verdict on speculation: does the drafter work, and what does the server think it gains?"""

from sgl_eagle.check.evidence import Evidence
from sgl_eagle.check.report import Verdict
from sgl_eagle.client.metrics import SpeculationState

_FIX_DRAFTER = "Use a drafter that was trained for this model, or none."
# `auto` can drop a useless drafter after two runs of three rounds, long before the server has the
# drafts for a verdict of its own.
_MIN_FIRST_DRAFTS = 6
_MIN_ACCEPT_RATE = 0.05


def accept_length(evidence: Evidence) -> float | None:
    drafts = evidence.drafts
    return drafts.tokens / drafts.rounds if drafts.rounds > 0 and drafts.proposed > 0 else None


def _acceptance(state: SpeculationState) -> str:
    accepted, proposed = state.accepted_first_drafts, state.first_drafts
    return (
        f"{accepted} of the drafter's {proposed} first drafts ({accepted / proposed:.0%}) were "
        "accepted since the start"
    )


def _estimate(state: SpeculationState) -> str:
    if state.estimated_speedup is None:
        return ""
    reason = f" (depth: {state.depth_reason})" if state.depth_reason else ""
    return f"; estimated speed-up {state.estimated_speedup:.2f}x over plain decoding{reason}"


def _drafts(evidence: Evidence) -> Verdict:
    drafts, length, state = evidence.drafts, accept_length(evidence), evidence.speculation
    is_low = state.accepted_first_drafts < _MIN_ACCEPT_RATE * state.first_drafts
    if is_low and state.first_drafts >= _MIN_FIRST_DRAFTS:
        caution = " So few drafts can miss by chance, so first check again after more traffic."
        fix = _FIX_DRAFTER + ("" if state.drafter_looks_wrong else caution)
        return Verdict("warn", _acceptance(state), fix)
    if state.drafter_looks_wrong:
        detail = "the server finds that under 5% of its drafter's first drafts are accepted"
        return Verdict("warn", detail, _FIX_DRAFTER)
    if length is None:
        earlier = f"; {_acceptance(state)}" if state.first_drafts else ""
        return Verdict("skip", f"the server reported no drafts for these requests{earlier}")
    detail = f"accept length {length:.2f} over {drafts.rounds} rounds"
    # Undrafted rounds lower the accept length too, so only the acceptance rate blames the drafter.
    if length < 1.1 and drafts.proposed >= 50 and drafts.accepted < 0.02 * drafts.proposed:
        detail += f": {drafts.accepted} of {drafts.proposed} drafts were accepted"
        return Verdict("warn", detail, _FIX_DRAFTER)
    return Verdict("ok", detail)


def judge_speculation(evidence: Evidence) -> Verdict:
    verdict = _drafts(evidence)
    return Verdict(verdict.status, verdict.detail + _estimate(evidence.speculation), verdict.fix)
