"""The Prometheus rules, evaluated by promtool. A series has one sample a minute."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.servers import serve

RULES = Path(__file__).parents[2] / "deploy/alerts.yaml"
ALERTS = {rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
COLLAPSED, NOT_PAYING = "SglEagleAcceptanceCollapsed", "SglEagleSpeculationNotPaying"
LEAKED, GROWING = "SglEagleReasoningLeaked", "SglEagleQueueGrowing"
DRAFTED, ACCEPTED = "sgl_eagle:rounds_by_source_total", "sgl_eagle:accepted_by_source_total"
ROUNDS, SPEEDUP = "sgl_eagle:rounds_total", "sgl_eagle:estimated_speedup"
LEAKS, QUEUE = "sgl_eagle:reasoning_leaks_total", "sglang:num_queue_reqs"
MINUTES = 60


def series(name, values, **labels):
    pairs = ",".join(f'{key}="{value}"' for key, value in ({"instance": "a"} | labels).items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def rising(step):
    return f"0+{step}x{MINUTES}"


def steady(value):
    return f"{value}+0x{MINUTES}"


def replica(instance="a", ranks=1, **changes):
    """A busy server that drafts well, but for `changes`. None leaves a series out."""
    values = {
        "rounds": rising(6000),
        "undrafted": None,
        "drafted": rising(6000),
        "accepted": rising(9000),
        "speedup": steady(1.6),
        "queue": steady(0),
        "leaks": steady(0),
    } | changes
    found = [series(LEAKS, values["leaks"], instance=instance)]
    for rank in range(ranks):
        labels = {"instance": instance, "tp_rank": rank, "pp_rank": 0, "moe_ep_rank": rank}
        found += [
            series(ROUNDS, values["rounds"], depth=3, **labels),
            series(ROUNDS, values["undrafted"], depth=0, **labels),
            series(DRAFTED, values["drafted"], source="drafter", **labels),
            series(ACCEPTED, values["accepted"], source="drafter", **labels),
            series(SPEEDUP, values["speedup"] if rank == 0 else None, **labels),
            series(QUEUE, values["queue"], **labels),
        ]
    return [each for each in found if each["values"]]


def copies(rounds, accepted):
    labels = {"source": "copy", "tp_rank": 0, "pp_rank": 0, "moe_ep_rank": 0}
    return [series(DRAFTED, rising(rounds), **labels), series(ACCEPTED, rising(accepted), **labels)]


IDLE = dict.fromkeys(("rounds", "drafted", "accepted"), steady(5000))
RESTING = {"undrafted": rising(60000), "rounds": rising(300), "drafted": rising(300)}
FAULTY = {"accepted": rising(60), "speedup": steady(0.7), "queue": rising(3), "leaks": rising(1)}
RESTARTED = "0+6000x40 0+6000x19"

# The series, and the alerts that fire on instance `a` at the end of the hour.
CASES = {
    "healthy": (replica(), []),
    "idle": (replica(**IDLE), []),
    "idle with a stale estimate": (replica(**IDLE, speedup=steady(0.5)), []),
    "auto resting through a short peak": (
        replica(**RESTING, accepted=rising(450), speedup="1.6+0x35 1+0x24"),
        [],
    ),
    "a small but real gain": (replica(speedup=steady(1.1)), []),
    "auto resting, as the drafter is useless": (
        replica(**RESTING, accepted=rising(3), speedup=steady(1)),
        [COLLAPSED, NOT_PAYING],
    ),
    "auto resting for good": (
        replica(**RESTING, accepted=rising(450), speedup=steady(1)),
        [NOT_PAYING],
    ),
    "a fixed depth": (replica(speedup=None), []),
    "a fixed depth and a wrong drafter": (replica(speedup=None, accepted=rising(60)), [COLLAPSED]),
    "a drafter that stops fitting": (replica(accepted="0+9000x15 135000+60x44"), [COLLAPSED]),
    "a drafter that fits again": (replica(accepted="0+60x50 3000+9000x9"), []),
    "too few drafts to judge": (replica(drafted=rising(5), accepted=steady(0)), []),
    "too few drafts on each of 8 ranks": (
        replica(ranks=8, drafted=rising(5), accepted=steady(0)),
        [],
    ),
    "good copies hide no wrong drafter": (
        replica(accepted=rising(60)) + copies(6000, 60000),
        [COLLAPSED],
    ),
    "poor copies and no drafter": (replica(drafted=None, accepted=None) + copies(6000, 60), []),
    "a short dip in speed": (replica(speedup="1.6+0x45 0.5+0x14"), []),
    "a restart": (replica(rounds=RESTARTED, drafted=RESTARTED, leaks="7+0x50 0+0x9"), []),
    "a first leak": (replica(leaks="0+0x55 1+0x4"), [LEAKED]),
    "an old leak": (replica(leaks="0+0x20 1+0x39"), []),
    "a growing queue": (replica(queue=rising(1)), [GROWING]),
    "a long but steady queue": (replica(queue=steady(500)), []),
    "a burst that drains": (replica(queue="0+0x47 300-20x12"), []),
    "a burst that has just arrived": (replica(queue="0+0x52 300-5x7"), []),
    "one priority grows while the total does not": (
        [series(QUEUE, steady(100)), series(QUEUE, rising(1), priority=1)],
        [],
    ),
    "8 ranks raise each alert once": (replica(ranks=8, **FAULTY), ALERTS),
    "good replicas hide no faulty one": (
        replica(**FAULTY) + replica("b", ranks=8) + replica("c", **IDLE, speedup=steady(0.5)),
        ALERTS,
    ),
}


@pytest.fixture(scope="module")
def promtool():
    """`.ci/run` puts it beside this Python."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    found = shutil.which("promtool", path=path)
    if not found and not os.environ.get("CI"):
        pytest.skip("promtool, which comes with Prometheus, is not installed")

    def run(*arguments):
        result = subprocess.run([found or "promtool", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def require_firing(promtool, folder, inputs, alerts):
    firing = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [
            {"labels": f'{{alertname="{alert}",instance="a"}}', "value": 1} for alert in alerts
        ],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", folder / "test.yaml")


def test_the_rules_and_their_templates_parse(promtool):
    promtool("check", "rules", RULES)


@pytest.mark.parametrize("case", CASES)
def test_which_alerts_fire(promtool, tmp_path, case):
    require_firing(promtool, tmp_path, *CASES[case])


@pytest.mark.usefixtures("forked_servers")
def test_a_live_server_exports_what_the_rules_name(promtool, tmp_path, tiny_llama):
    named = set(re.findall(r"\b(?:sgl_eagle|sglang):\w+", RULES.read_text()))
    flags = ["--drafter", tiny_llama[1], "--copy-drafts=off", "--enable-metrics"]
    with serve(tmp_path, tiny_llama[0], *flags) as server:

        def samples():
            text = server.http.get(f"{server.url}/metrics").text
            families = text_string_to_metric_families(text)
            return [each for family in families for each in family.samples if each.name in named]

        # increase() would miss the first leak of a counter that began with it.
        assert [each.value for each in samples() if each.name == LEAKS] == [0]
        for _ in range(10):  # `auto` has an estimate once it has timed its depths.
            server.generate([5, 6], 200, ignore_eos=True)
            live = samples()
            if not (missing := named - {each.name for each in live}):
                break
    assert not missing

    # With the server's own labels and a faulty server's values, every rule's two sides match.
    values = {ROUNDS: rising(6000), DRAFTED: rising(6000), ACCEPTED: FAULTY["accepted"]}
    values |= {SPEEDUP: FAULTY["speedup"], QUEUE: FAULTY["queue"], LEAKS: FAULTY["leaks"]}
    inputs = [series(s.name, values[s.name], **s.labels) for s in live if s.name in values]
    require_firing(promtool, tmp_path, inputs, ALERTS)
