from pathlib import Path

import pytest

from sgl_eagle.bench.sweep.arms import started_arms
from sgl_eagle.bench.sweep.results import Cell, Results
from sgl_eagle.bench.sweep.schedule import make_groups, server_groups


@pytest.fixture
def version_1():
    """The results.json of a real sweep of a tiny model. Never write it again."""
    return Path(__file__).with_name("results_v1.json")


@pytest.fixture
def sweep_of(version_1):
    """Results in the schedule's order, where `speed(arm, concurrency, step)` is in tokens/s."""

    def make(arms, speed=None, side_by_side=9, **settings):
        old = Results.model_validate_json(version_1.read_text())
        settings = {"arms": started_arms(arms), "model": "m", "serve_flags": [], **settings}
        results = Results(
            settings=old.settings.model_copy(update=settings),
            machine=old.machine,
            groups=make_groups([arm.name for arm in settings["arms"]], side_by_side),
            interleaved=side_by_side > 1,
        )
        blocks = (
            [block for group in server_groups(results) for block in group.blocks] if speed else []
        )
        for block in blocks:
            users = block.point.concurrency
            for arm in block.arms:
                seconds = 11 * users / speed(arm, users, len(results.cells))
                cell = Cell(
                    arm=arm,
                    group=block.group,
                    **block.point._asdict(),
                    repeat=block.repeat,
                    started="2030-01-01T00:00:00Z",
                    seconds=seconds,
                    prompt_tokens=5 * users,
                    tokens=[11] * users,
                    first_token_ms=[200 * seconds] * users,
                    last_token_ms=[1000 * seconds] * users,
                    outputs=["same"] * users,
                )
                results.cells.append(cell)
        return results

    return make
