"""The verdict on speculation, from what each kind of server says at /server_info."""

import pytest

from sgl_eagle.check.evidence import Evidence, Exchange, ServedModel
from sgl_eagle.check.judge import judge
from sgl_eagle.client.metrics import read_speculation
from sgl_eagle.client.replies import DraftCounts, Reply
from sgl_eagle.runtime.speculation.stats import RoundStats

GOOD = DraftCounts(rounds=40, tokens=100, proposed=120, accepted=60)


def rank(accepted, proposed, **fields):
    stats = RoundStats()
    stats.record_first_drafts(n < accepted for n in range(proposed))
    return {"speculation": stats.summary() | fields}


def report_on(*ranks, **facts):
    state = read_speculation({"internal_states": list(ranks)})
    exchanges = [Exchange("q", Reply("5"), Reply("5"))]
    report = judge(Evidence("url", ServedModel("m"), exchanges, 9, speculation=state, **facts))
    assert not report.failed
    return report


@pytest.mark.parametrize("drafts", [DraftCounts(), GOOD], ids=["undrafted", "copies accepted"])
@pytest.mark.parametrize(
    ("ranks", "named", "is_unsure"),
    [
        ([(0, 6)], "0 of the drafter's 6 first drafts (0%)", True),
        ([(0, 3), (0, 4)], "0 of the drafter's 7 first drafts (0%)", True),
        ([(20, 1000)], "20 of the drafter's 1000 first drafts (2%)", False),
    ],
    ids=["fresh", "two ranks", "long stopped"],
)
def test_a_useless_drafter_is_named_with_its_acceptance(drafts, ranks, named, is_unsure):
    verdict = report_on(*(rank(*each) for each in ranks), drafts=drafts).checks["speculation"]
    assert verdict.status == "warn" and named in verdict.detail
    assert ("by chance" in verdict.fix) == is_unsure


@pytest.mark.parametrize(("accepted", "proposed"), [(0, 5), (1, 11), (450, 1000)])
def test_a_drafter_that_is_only_idle_is_not_blamed(accepted, proposed):
    verdict = report_on(rank(accepted, proposed)).checks["speculation"]
    assert verdict.status == "skip" and f"{accepted} of the drafter's {proposed}" in verdict.detail


@pytest.mark.parametrize(
    ("state", "status"),
    [
        ({}, "ok"),
        ({"speculation": None}, "ok"),
        ({"speculation": {"drafter_looks_wrong": False}}, "ok"),
        ({"speculation": {"drafter_looks_wrong": True}}, "warn"),
    ],
    ids=["stock", "off", "older", "older and useless"],
)
def test_a_server_that_says_less_is_still_checked(state, status):
    report = report_on(state, drafts=GOOD)
    assert report.checks["speculation"].status == status
    assert "speed-up" not in report.as_text()
    assert (report.as_json()["estimated_speedup"], report.as_json()["depth_reason"]) == (None, None)


@pytest.mark.parametrize(("accepted", "drafts"), [(60, GOOD), (60, DraftCounts()), (0, GOOD)])
def test_the_lowest_estimate_is_printed_under_every_verdict(accepted, drafts):
    estimates = [(None, None), (1.5, "trial"), (1.234, "fastest")]
    ranks = [rank(accepted, 100, estimated_speedup=x, depth_reason=why) for x, why in estimates]
    report = report_on(*ranks, drafts=drafts)
    assert "estimated speed-up 1.23x over plain decoding (depth: fastest)" in report.as_text()
    data = report.as_json()
    assert (data["estimated_speedup"], data["depth_reason"]) == (1.234, "fastest")


def test_a_fixed_depth_has_a_reason_and_no_estimate():
    report = report_on(rank(60, 100, estimated_speedup=None, depth_reason="fixed"), drafts=GOOD)
    assert (report.estimated_speedup, report.depth_reason) == (None, "fixed")
    assert report.checks["speculation"].detail == "accept length 2.50 over 40 rounds"
