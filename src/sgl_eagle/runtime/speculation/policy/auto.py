"""`--speculation auto`: the depth with the most tokens per second, from live measurements.

Each band of load runs its fastest depth. Another is tried for a few rounds only if it might be
faster, and only as far as the band's budget allows. Measurements may arrive any number of rounds
late, as long as they arrive in order.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from sgl_eagle.runtime.speculation.policy.acceptance import AcceptanceEstimator
from sgl_eagle.runtime.speculation.policy.costs import Costs
from sgl_eagle.runtime.speculation.policy.depths import Load

HOLD_ROUNDS = 8
# The median of three drops the first round's one-off costs.
TRIAL_ROUNDS = 3
# A new band's depth is a guess from other loads, so it is kept just long enough to be timed.
FIRST_ROUNDS = TRIAL_ROUNDS
# The share of time that trials may lose. A band starts with, and can save up, a few rounds' worth.
BUDGET = 0.005
SAVINGS = 1.5
# Each trial is charged at least this many rounds, which keeps trials of a near tie rare.
LEAST_CHARGE = 0.25
# The most that the uncertainty of its cost may count against drafting.
CAUTION = 0.05
# The upper confidence bounds that choose a trial, in standard deviations.
ACCEPTANCE_OPTIMISM = 1.0
COST_OPTIMISM = 1.5
# A band with full savings looks further, or one bad measurement could stand for good.
SPARE_COST_OPTIMISM = 3.0


class AutoPolicy:
    def __init__(self, deepest: int) -> None:
        self._deepest = deepest
        self._credit: dict[Load, float] = {}  # for trials, in rounds at the band's best depth
        self._costs = Costs(deepest)
        self._acceptance: dict[int, AcceptanceEstimator] = {}  # by band of context
        self._rounds_since_decision = 0
        self._last_decision: tuple[Load, int] | None = None
        # The latest log times at one load and depth, and the depth and median of the run before.
        self._run: deque[float] = deque(maxlen=TRIAL_ROUNDS)
        self._run_of: tuple[Load, int] | None = None
        self._run_before: tuple[int, float] | None = None

    def _add(self, load: Load) -> None:
        self._credit[load] = SAVINGS
        self._costs.add(load)
        if not self._acceptance:
            self._acceptance[load.context] = AcceptanceEstimator(self._deepest)
        elif load.context not in self._acceptance:
            nearest = min(self._acceptance, key=lambda context: abs(context - load.context))
            self._acceptance[load.context] = self._acceptance[nearest].moved()

    def decide(self, load: Load, drag: float = 0) -> tuple[int, int]:
        """A depth, and the rounds to keep it for unless the load changes.

        `drag` is how much less this batch gains than its rounds do, per draft: see `bursts.py`.
        """
        if is_new := load not in self._credit:
            self._add(load)
        self._settle_rounds()
        acceptance, cost = self._acceptance[load.context], self._costs.mean(load)
        burden = cost + drag * np.arange(self._deepest + 1)
        speed = acceptance.log_tokens() - burden
        # Wrongly drafting is slower than no speculation, while wrongly resting only forgoes a gain.
        depth = best = int((speed - np.minimum(self._costs.std(load, 0) / 2, CAUTION)).argmax())
        # A trial is measured against the rounds just before it.
        if self._last_decision == (load, best) and self._credit[load] > 0:
            optimism = SPARE_COST_OPTIMISM if self._credit[load] >= SAVINGS else COST_OPTIMISM
            upper_bound = acceptance.log_tokens(ACCEPTANCE_OPTIMISM) - burden
            depth = int((upper_bound + optimism * self._costs.std(load, best)).argmax())
        self._last_decision = load, depth
        if depth == best:
            return depth, FIRST_ROUNDS if is_new else HOLD_ROUNDS
        length = TRIAL_ROUNDS * math.exp(cost[depth] - cost[best])
        loss = 1 - math.exp(speed[depth] - speed[best])
        self._credit[load] -= max(length * loss, LEAST_CHARGE)
        return depth, TRIAL_ROUNDS

    def _settle_rounds(self) -> None:
        rounds, self._rounds_since_decision = self._rounds_since_decision, 0
        if self._last_decision is not None:
            load, _ = self._last_decision
            self._credit[load] = min(self._credit[load] + BUDGET * rounds, SAVINGS)
            self._costs.age(load, rounds)
            self._acceptance[load.context].age(rounds)

    def record_acceptance(self, load: Load, depth: int, accepted: Sequence[int]) -> None:
        self._acceptance[load.context].record(depth, accepted)

    def record_time(self, load: Load, depth: int, seconds: float) -> None:
        self._rounds_since_decision += 1
        run = self._run
        if self._run_of != (load, depth):
            self._run_before = None
            if self._run_of and self._run_of[0] == load and len(run) == TRIAL_ROUNDS:
                self._run_before = self._run_of[1], median(run)
            self._run_of = load, depth
            run.clear()
        run.append(math.log(max(seconds, 1e-9)))
        if len(run) == TRIAL_ROUNDS and self._run_before is not None:
            depth_before, time_before = self._run_before
            self._costs.compare(load, depth_before, depth, median(run) - time_before)
            self._run_before = None
