"""`--speculation auto`: the depth with the most tokens per second, from live measurements.

Each band of load has a current depth. Another depth is tried for a few rounds only if it might be
better, and only as far as the band's budget allows. Measurements may arrive any number of rounds
late, as long as they arrive in order.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_eagle.speculation.costs import Costs
from sgl_eagle.speculation.depths import Load
from sgl_eagle.speculation.estimates import Acceptance

HOLD_ROUNDS = 8
# The median of three drops the first round's one-off costs.
TRIAL_ROUNDS = 3
# A depth must be this much faster to take over.
MARGIN = 0.015
# The share of time that trials may lose. A band starts with, and can save up, a few rounds' worth.
BUDGET = 0.005
SAVINGS = 1.5
# Each trial is charged at least this many rounds, which keeps trials of a near tie rare.
LEAST_CHARGE = 0.25
# The most that doubt of its cost may count against drafting.
CAUTION = 0.05
OPTIMISM = 1.5  # in standard deviations


@dataclass
class _Band:
    depth: int
    credit: float = SAVINGS  # in rounds at `depth`


class AutoPolicy:
    def __init__(self, deepest: int) -> None:
        self._deepest = deepest
        # Deeper drafts spread a burst's requests further apart.
        self._spreads = np.sqrt(np.arange(deepest + 1))
        self._bands: dict[Load, _Band] = {}
        self._costs = Costs(deepest)
        self._acceptance: dict[int, Acceptance] = {}  # by band of context
        self._rounds_since_decision = 0
        self._last_decision: tuple[Load, int] | None = None
        # The latest log times at one load and depth, and the depth and times of the run before.
        self._run: deque[float] = deque(maxlen=TRIAL_ROUNDS)
        self._run_of: tuple[Load, int] | None = None
        self._run_before: tuple[int, list[float]] | None = None

    def _band(self, load: Load) -> _Band:
        def distance(other: Load) -> int:
            return abs(other.batch - load.batch) + abs(other.context - load.context)

        if load in self._bands:
            return self._bands[load]
        self._costs.add(load)
        if not self._bands:
            self._bands[load] = _Band(self._deepest)
            self._acceptance[load.context] = Acceptance(self._deepest)
        else:
            nearest = min(self._bands, key=distance)
            self._bands[load] = _Band(self._bands[nearest].depth)
            if load.context not in self._acceptance:
                self._acceptance[load.context] = self._acceptance[nearest.context].moved()
        return self._bands[load]

    def decide(self, load: Load, drag: float = 0) -> tuple[int, int]:
        """A depth, and the rounds to keep it for unless the load changes.

        `drag` is how much less this batch gains at depth 1 than its rounds do: see `bursts.py`.
        """
        band = self._band(load)
        self._settle_rounds()
        cost = self._costs.mean(load)
        speed = self._acceptance[load.context].log_tokens() - cost - drag * self._spreads
        # Wrongly drafting is slower than no speculation, while wrongly resting only forgoes a gain.
        judged = speed - np.minimum(self._costs.doubt(load, 0) / 2, CAUTION)
        best = int(judged.argmax())
        if judged[best] > judged[band.depth] + MARGIN:
            band.depth = best
        depth, rounds = band.depth, HOLD_ROUNDS
        # A trial is measured against the rounds just before it.
        if self._last_decision == (load, band.depth) and band.credit > 0:
            depth = self._contender(load, drag)
        if depth != band.depth:
            rounds = TRIAL_ROUNDS
            length = math.exp(cost[depth] - cost[band.depth])
            loss = 1 - math.exp(speed[depth] - speed[band.depth])
            band.credit -= max(rounds * length * loss, LEAST_CHARGE)
        self._last_decision = load, depth
        return depth, rounds

    def _settle_rounds(self) -> None:
        rounds, self._rounds_since_decision = self._rounds_since_decision, 0
        if self._last_decision is not None:
            load, _ = self._last_decision
            band = self._bands[load]
            band.credit = min(band.credit + BUDGET * rounds, SAVINGS)
            self._costs.age(load, rounds)
            self._acceptance[load.context].age(rounds)

    def _contender(self, load: Load, drag: float) -> int:
        """The depth that is fastest if its doubts turn out well, or else the current one."""
        band, acceptance = self._bands[load], self._acceptance[load.context]
        tokens = acceptance.log_tokens(OPTIMISM)
        tokens -= drag * self._spreads
        # A band with savings to spare looks further, or one bad measurement could stand for good.
        optimism = OPTIMISM * (2 if band.credit >= SAVINGS else 1)
        hope = tokens - self._costs.mean(load) + optimism * self._costs.doubt(load, band.depth)
        hope[band.depth] += MARGIN
        return int(hope.argmax())

    def record_acceptance(self, load: Load, depth: int, accepted: Sequence[int]) -> None:
        self._acceptance[load.context].record(depth, accepted)

    def record_time(self, load: Load, depth: int, seconds: float) -> None:
        self._rounds_since_decision += 1
        run = self._run
        if self._run_of != (load, depth):
            self._run_before = None
            if self._run_of and self._run_of[0] == load and len(run) == TRIAL_ROUNDS:
                self._run_before = self._run_of[1], list(run)
            self._run_of = load, depth
            run.clear()
        run.append(math.log(max(seconds, 1e-9)))
        if len(run) == TRIAL_ROUNDS and self._run_before is not None:
            self._costs.compare(load, *self._run_before, depth, list(run))
            self._run_before = None
