"""A short run of the soak benchmark."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.servers import AUDITED, GRAPHS, OVERLAP, environment

SOAK = Path(__file__).parents[2] / "benchmarks/scripts/soak.py"


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([OVERLAP], id="overlap"),
        pytest.param([], id="no-overlap", marks=pytest.mark.full),
        pytest.param([OVERLAP, "--drafter", "copy"], id="copy", marks=pytest.mark.full),
    ],
)
def test_hostile_traffic_changes_no_output_and_leaks_no_slot(tiny_llama, flags):
    target, drafter = tiny_llama
    command = [sys.executable, SOAK, target, "--drafter", drafter, "--requests=120"]
    command += map(str, [*flags, *GRAPHS])
    run = subprocess.run(
        command, env=environment(AUDITED), capture_output=True, text=True, timeout=900
    )
    assert run.returncode == 0, run.stdout + run.stderr[-6000:]
    result = json.loads(run.stdout)
    assert result["equal"] + result["refused"] + result["broken_off"] == 120
    assert result["kv_slots_held"] == 0
    for happened in ("refused", "broken_off", "retractions", "cached_tokens"):
        assert result[happened] > 0, happened
    assert result["speculation"]["switches"] > 10
    assert result["speculation"]["accepted_by_position"][6] > 0  # Only a copy goes so deep.
