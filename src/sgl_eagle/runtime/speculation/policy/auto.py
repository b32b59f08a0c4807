"""`--speculation auto`: the round with the most tokens per second, from live measurements.

Each bucket of load is a bandit whose arms are the shapes of a round. It runs the arm with the best
estimated speed. It gives another arm a trial of a few rounds only if that arm has the highest upper
confidence bound (UCB), and only as far as its exploration budget allows. Measurements may arrive
any number of rounds late, as long as they arrive in order.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from sgl_eagle.runtime.speculation.policy.acceptance import AcceptanceEstimator
from sgl_eagle.runtime.speculation.policy.copies import CopyForecast
from sgl_eagle.runtime.speculation.policy.costs import CostEstimator
from sgl_eagle.runtime.speculation.policy.depths import Decision, Load, RoundShape

HOLD_ROUNDS = 8
# A trial takes the median of three rounds, which drops the first round's one-off costs.
TRIAL_ROUNDS = 3
# Where rows are dear, one wide round can take as long as 16 plain ones, and one is enough to tell.
WIDE_TRIAL_ROUNDS = 1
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
# Where drafting seems to win, no bound may lead to depth 0 again, and its first time is a cold one.
# But the reported speed-up rests on that time. So depth 0 gets a trial whenever a bucket's rounds
# have doubled since its last, at gaps within these bounds.
MIN_BASELINE_GAP, MAX_BASELINE_GAP = 200, 1600
# The forecast of copies moves every round, and resuming the drafter costs a pass. So starting or
# stopping it must gain this much, in log speed.
HYSTERESIS = 0.02


class AutoPolicy:
    def __init__(self, arms: Sequence[RoundShape]) -> None:
        self._depths, self._steps, is_wide = np.array(arms).T
        self._is_wide = is_wide.astype(bool)
        self._deepest = int(self._depths[~self._is_wide].max())
        self._budget: dict[Load, float] = {}
        # By bucket: its rounds so far, and their count when it last ran depth 0.
        self._rounds: Counter[Load] = Counter()
        self._last_undrafted: Counter[Load] = Counter()
        self._tail_costs = np.zeros(len(arms))
        self._costs = CostEstimator(arms)
        self._acceptance: dict[int, AcceptanceEstimator] = {}  # by context bucket
        self._rounds_since_decision = 0
        self._last_decision: tuple[Load, int] | None = None
        # A run is consecutive rounds at one load and arm. These are the current run's latest log
        # times, its load and arm, and the arm and log times of the run before it, until compared.
        self._run: deque[float] = deque(maxlen=TRIAL_ROUNDS)
        self._run_of: tuple[Load, int] | None = None
        self._run_before: tuple[int, list[float]] | None = None

    def _add_bucket(self, load: Load) -> None:
        self._budget[load] = MAX_BUDGET
        self._costs.add(load)
        if not self._acceptance:
            self._acceptance[load.context] = AcceptanceEstimator(self._deepest)
        elif load.context not in self._acceptance:
            nearest = min(self._acceptance, key=lambda context: abs(context - load.context))
            self._acceptance[load.context] = self._acceptance[nearest].as_prior()

    def _log_tokens(self, load: Load, copies: CopyForecast | None, z_score: float) -> np.ndarray:
        """By arm. Each request gets the better of its copy and the drafter's chain."""
        drafter = self._acceptance[load.context].log_tokens(z_score)[self._steps]
        if copies is None:
            return drafter
        better = np.maximum(copies.tokens[:, self._depths], np.exp(drafter))
        return np.log(copies.shares @ better)

    def decide(
        self,
        load: Load,
        streak: int,
        tail_penalty: float = 0,
        copies: CopyForecast | None = None,
        wide_limit: int = 0,
    ) -> Decision:
        """`streak` and `wide_limit` are the schedule's.

        `tail_penalty` is the share of its speed that a burst loses per draft: see `bursts.py`.
        """
        if is_new := load not in self._budget:
            self._add_bucket(load)
        self._advance_time()
        cost = self._costs.mean(load)
        self._tail_costs = tail_penalty * np.minimum(self._depths, self._deepest)
        penalised_cost = cost + self._tail_costs
        penalised_cost[self._is_wide & (self._depths > wide_limit)] = math.inf
        speed = self._log_tokens(load, copies, 0) - penalised_cost
        # Drafting by mistake is slower than plain decoding, while not drafting only forgoes a gain.
        penalty = np.minimum(self._costs.std(load, 0) / 2, MAX_RISK_PENALTY)
        if copies is not None and self._last_decision is not None:
            penalty[0] += HYSTERESIS if self._last_decision[1] else -HYSTERESIS
        arm = best = int((speed - penalty).argmax())
        # A trial is timed against the rounds just before it, so those must be at the best arm.
        is_settled = self._last_decision == (load, best) and streak >= TRIAL_ROUNDS
        if is_settled and self._budget[load] > 0:
            cost_z = FULL_BUDGET_COST_Z if self._budget[load] >= MAX_BUDGET else COST_Z
            upper_bound = self._log_tokens(load, copies, ACCEPTANCE_Z) - penalised_cost
            arm = int((upper_bound + cost_z * self._costs.std(load, best)).argmax())
            if self._lacks_baseline(load, best):
                arm = 0
        self._last_decision = load, arm
        if arm == best:
            # A wide round is only as good as this moment's copies.
            rounds = 1 if self._is_wide[arm] else FIRST_ROUNDS if is_new else HOLD_ROUNDS
            return Decision(arm, rounds, is_guess=is_new)
        rounds = WIDE_TRIAL_ROUNDS if self._is_wide[arm] else TRIAL_ROUNDS
        duration = rounds * math.exp(cost[arm] - cost[best])
        regret = duration * (1 - math.exp(speed[arm] - speed[best]))
        self._budget[load] -= max(regret, MIN_TRIAL_REGRET)
        return Decision(arm, rounds, is_trial=True)

    def _lacks_baseline(self, load: Load, best: int) -> bool:
        timed = self._last_undrafted[load]
        wait = min(max(timed, MIN_BASELINE_GAP), MAX_BASELINE_GAP)
        return self._rounds[load] - timed >= wait and not self._is_wide[best]

    def _advance_time(self) -> None:
        """Refill the budget and age the estimates, for the rounds since the last decision."""
        rounds, self._rounds_since_decision = self._rounds_since_decision, 0
        if self._last_decision is not None:
            load, _ = self._last_decision
            self._budget[load] = min(self._budget[load] + BUDGET_RATE * rounds, MAX_BUDGET)
            self._costs.age(load, rounds)
            self._acceptance[load.context].age(rounds)

    def cost(self, load: Load, arm: int) -> float:
        """The time of a round at this arm, in undrafted rounds, with a burst's tail penalty."""
        cost = self._costs.mean(load)
        return math.exp(cost[arm] - cost[0] + self._tail_costs[arm])

    def record_acceptance(self, load: Load, arm: int, accepted: Sequence[int]) -> None:
        """`accepted` leaves out the requests that were copying, which the forecast covers."""
        self._acceptance[load.context].record(self._steps[arm], accepted)

    def record_time(self, load: Load, arm: int, seconds: float) -> None:
        self._rounds_since_decision += 1
        self._rounds[load] += 1
        if not arm:
            self._last_undrafted[load] = self._rounds[load]
        if self._run_of != (load, arm):
            before = None
            if self._run_of and self._run_of[0] == load:
                # Copies cut runs short, and an arm that was never timed could be chosen for good.
                self._compare_runs(*self._run_of)
                before = self._run_of[1], [*self._run]
            self._run_before, self._run_of = before, (load, arm)
            self._run.clear()
        self._run.append(math.log(max(seconds, 1e-9)))
        if len(self._run) == TRIAL_ROUNDS:
            self._compare_runs(load, arm)

    def _compare_runs(self, load: Load, arm: int) -> None:
        if self._run_before is not None:
            (arm_before, times), self._run_before = self._run_before, None
            is_short = min(len(times), len(self._run)) < TRIAL_ROUNDS
            self._costs.compare(load, arm_before, arm, median(self._run) - median(times), is_short)
