"""`--speculation auto`: the depth with the most tokens per second, from live measurements.

Each bucket of load is a bandit whose arms are the depths. It runs the depth with the best estimated
speed. It gives another depth a trial of a few rounds only if that depth has the highest upper
confidence bound (UCB), and only as far as its exploration budget allows. Measurements may arrive
any number of rounds late, as long as they arrive in order.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from sgl_eagle.runtime.speculation.policy.acceptance import AcceptanceEstimator
from sgl_eagle.runtime.speculation.policy.costs import CostEstimator
from sgl_eagle.runtime.speculation.policy.depths import Load

HOLD_ROUNDS = 8
# A trial takes the median of three rounds, which drops the first round's one-off costs.
TRIAL_ROUNDS = 3
# A new bucket's depth is a guess from other buckets, so it is kept just long enough to be timed.
FIRST_ROUNDS = TRIAL_ROUNDS
# The exploration budget is the time that a bucket's trials may lose, in rounds at its best depth.
# It starts at MAX_BUDGET, and each round refills it by BUDGET_RATE.
BUDGET_RATE = 0.005
MAX_BUDGET = 1.5
# Each trial spends at least this much of the budget, which keeps trials of a near tie rare.
MIN_TRIAL_REGRET = 0.25
# The most that the standard deviation of a depth's cost may count against it, in log time.
MAX_RISK_PENALTY = 0.05
# The upper confidence bounds that choose a trial, in standard deviations.
ACCEPTANCE_Z = 1.0
COST_Z = 1.5
# A bucket with a full budget uses a wider bound, or one bad measurement could stand for good.
FULL_BUDGET_COST_Z = 3.0


class AutoPolicy:
    def __init__(self, deepest: int) -> None:
        self._deepest = deepest
        self._budget: dict[Load, float] = {}
        self._costs = CostEstimator(deepest)
        self._acceptance: dict[int, AcceptanceEstimator] = {}  # by context bucket
        self._rounds_since_decision = 0
        self._last_decision: tuple[Load, int] | None = None
        # A run is consecutive rounds at one load and depth. These are the current run's latest log
        # times, its load and depth, and the depth and median log time of the run before it.
        self._run: deque[float] = deque(maxlen=TRIAL_ROUNDS)
        self._run_of: tuple[Load, int] | None = None
        self._run_before: tuple[int, float] | None = None

    def _add_bucket(self, load: Load) -> None:
        self._budget[load] = MAX_BUDGET
        self._costs.add(load)
        if not self._acceptance:
            self._acceptance[load.context] = AcceptanceEstimator(self._deepest)
        elif load.context not in self._acceptance:
            nearest = min(self._acceptance, key=lambda context: abs(context - load.context))
            self._acceptance[load.context] = self._acceptance[nearest].as_prior()

    def decide(self, load: Load, tail_penalty: float = 0) -> tuple[int, int]:
        """A depth, and the rounds to keep it for unless the load changes.

        `tail_penalty` is the share of its speed that a burst loses per draft: see `bursts.py`.
        """
        if is_new := load not in self._budget:
            self._add_bucket(load)
        self._advance_time()
        acceptance, cost = self._acceptance[load.context], self._costs.mean(load)
        penalised_cost = cost + tail_penalty * np.arange(self._deepest + 1)
        speed = acceptance.log_tokens() - penalised_cost
        # Drafting by mistake is slower than plain decoding, while not drafting only forgoes a gain.
        risk_penalty = np.minimum(self._costs.std(load, 0) / 2, MAX_RISK_PENALTY)
        depth = best = int((speed - risk_penalty).argmax())
        # A trial is timed against the rounds just before it, so those must be at the best depth.
        if self._last_decision == (load, best) and self._budget[load] > 0:
            cost_z = FULL_BUDGET_COST_Z if self._budget[load] >= MAX_BUDGET else COST_Z
            upper_bound = acceptance.log_tokens(ACCEPTANCE_Z) - penalised_cost
            depth = int((upper_bound + cost_z * self._costs.std(load, best)).argmax())
        self._last_decision = load, depth
        if depth == best:
            return depth, FIRST_ROUNDS if is_new else HOLD_ROUNDS
        duration = TRIAL_ROUNDS * math.exp(cost[depth] - cost[best])
        regret = duration * (1 - math.exp(speed[depth] - speed[best]))
        self._budget[load] -= max(regret, MIN_TRIAL_REGRET)
        return depth, TRIAL_ROUNDS

    def _advance_time(self) -> None:
        """Refill the budget and age the estimates, for the rounds since the last decision."""
        rounds, self._rounds_since_decision = self._rounds_since_decision, 0
        if self._last_decision is not None:
            load, _ = self._last_decision
            self._budget[load] = min(self._budget[load] + BUDGET_RATE * rounds, MAX_BUDGET)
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
