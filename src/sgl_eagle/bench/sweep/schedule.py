"""The order of a sweep. Pure.

A machine's speed drifts by more than the differences that we look for, so the cells of a comparison
run back to back, in an order that favours no arm, and each point's repeats spread over the run.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_eagle.bench.sweep.results import Cell, Point, Results, SweepSettings


@dataclass(frozen=True)
class Block:
    """The cells that get the same requests, one after another."""

    group: int
    point: Point
    repeat: int
    arms: tuple[str, ...]

    @property
    def keys(self) -> set[tuple]:
        return {(self.group, self.point, self.repeat, arm) for arm in self.arms}


@dataclass(frozen=True)
class ServerGroup:
    """Servers that are up together, and what they run."""

    arms: tuple[str, ...]
    blocks: tuple[Block, ...]


def key_of(cell: Cell) -> tuple:
    return cell.group, cell.point, cell.repeat, cell.arm


def make_groups(arms: Sequence[str], side_by_side: int) -> list[list[str]]:
    """The fewest groups of at most `side_by_side` arms, of even size, each with the baseline."""
    baseline, *others = arms
    if side_by_side < 2 or not others:
        return [list(arms)]
    count = math.ceil(len(others) / (side_by_side - 1))
    edges = [len(others) * number // count for number in range(count + 1)]
    return [[baseline, *others[start:end]] for start, end in itertools.pairwise(edges)]


def _spread(settings: SweepSettings) -> list[tuple[float, Point, int]]:
    """Every point and repeat, by how far into the run it belongs, from 0 to 1."""
    return sorted(
        ((repeat + 0.5) / repeats, Point(temperature, context, concurrency, rate), repeat)
        for temperature, context, (concurrency, rate, repeats) in itertools.product(
            settings.temperature, settings.context, settings.levels
        )
        for repeat in range(repeats)
    )


def _rotated(arms: Sequence[str], repeat: int) -> tuple[str, ...]:
    """A Latin square of the arms. Every other cycle runs backwards, to vary the neighbours."""
    cycle, first = divmod(repeat, len(arms))
    order = (*arms[first:], *arms[:first])
    return order[::-1] if cycle % 2 else order


def server_groups(results: Results) -> list[ServerGroup]:
    spread = _spread(results.settings)
    if results.interleaved:
        return [
            ServerGroup(
                tuple(arms), tuple(Block(group, p, r, _rotated(arms, r)) for _, p, r in spread)
            )
            for group, arms in enumerate(results.groups)
        ]
    # Arms that run in turn go in ABBA order, with half the repeats each way, so drift cancels.
    (arms,) = results.groups
    out = [Block(0, p, r, (arm,)) for arm in arms for when, p, r in spread if when <= 0.5]
    back = [Block(0, p, r, (arm,)) for arm in arms[::-1] for when, p, r in spread if when > 0.5]
    turns = itertools.groupby(out + back, key=lambda block: block.arms)
    return [ServerGroup(arm, tuple(blocks)) for arm, blocks in turns]


def remaining(results: Results) -> list[ServerGroup]:
    """The groups of servers with work left, each with only its blocks that lack a cell."""
    done = set(map(key_of, results.cells))
    left = [
        ServerGroup(group.arms, tuple(block for block in group.blocks if not block.keys <= done))
        for group in server_groups(results)
    ]
    return [group for group in left if group.blocks]


def set_aside_unfinished(results: Results) -> None:
    """A block is run again whole: its cells cannot be compared across a restart."""
    again = {key for group in remaining(results) for block in group.blocks for key in block.keys}
    results.set_aside += [cell for cell in results.cells if key_of(cell) in again]
    results.cells = [cell for cell in results.cells if key_of(cell) not in again]
