"""What the depth policy loses without a rule, in percent of the best fixed depth's speed.

    PYTHONPATH=tests python benchmarks/scripts/policy_rules.py RULE... [--machine NAME] [--seeds N]

The simulation runs with and without the rule on the same seeds. Nothing is timed.
"""

import argparse
import math
import random
from collections import Counter
from statistics import fmean, stdev
from typing import Any
from unittest.mock import patch

from sgl_eagle.runtime.speculation.policy import acceptance, auto, bursts, costs
from support.simulation import MACHINES, USELESS, Simulation

# The value of a constant that turns each rule off.
RULES: dict[str, tuple[object, dict[str, Any]]] = {
    "cost-ucb": (auto, {"COST_Z": 0, "FULL_BUDGET_COST_Z": 0}),
    "full-budget-ucb": (auto, {"FULL_BUDGET_COST_Z": auto.COST_Z}),
    "acceptance-ucb": (auto, {"ACCEPTANCE_Z": 0}),
    "min-regret": (auto, {"MIN_TRIAL_REGRET": 0}),
    "first-rounds": (auto, {"FIRST_ROUNDS": auto.HOLD_ROUNDS}),
    "baseline-trials": (auto, {"MAX_BASELINE_GAP": math.inf, "MIN_BASELINE_GAP": math.inf}),
    "risk-penalty": (auto, {"MAX_RISK_PENALTY": 0}),
    "bucket-correlation": (costs, {"_CORRELATION_LENGTH": 0.05}),
    "min-step": (costs, {"_MIN_STEP": -math.inf}),
    "process-noise": (costs, {"_PROCESS_STD": 0}),
    "window-rounds": (acceptance, {"_WINDOW_ROUNDS": math.inf}),
    "window-drafts": (acceptance, {"_WINDOW_DRAFTS": math.inf}),
    "tail-penalty": (bursts, {"_MAX_PENALTY": 0}),
    "tail-penalty-cap": (bursts, {"_MAX_PENALTY": math.inf}),
}


def steady(simulation: Any, rates: list[float], rng: random.Random) -> float:
    shares = []
    for load in rng.sample([1, 4, 16, 32, 64], 5):
        batches = [max(1, round(rng.gauss(load, 0.12 * load))) for _ in range(80)]
        rounds = [batch for batch in batches for _ in range(10)]
        shares.append(simulation.run(rounds, rates).share_of_best)
    return fmean(shares)


def burst(simulation: Any, rates: list[float], rng: random.Random) -> float:
    seconds: dict[int, Counter[int | None]] = {2**power: Counter() for power in range(7)}
    for load in [*seconds] * 6:
        texts = simulation.texts(load, rates, 64)
        for fixed in (None, 0, 1, 2, 3):
            seconds[load][fixed] += simulation.burst(texts, fixed)
    return fmean(min(each[depth] for depth in range(4)) / each[None] for each in seconds.values())


def change(simulation: Any, rates: list[float], rng: random.Random) -> float:
    load = rng.choice([1, 8, 32])
    phases = [(1200, USELESS), (2000, rates), (800, USELESS)]
    return fmean(simulation.run([load] * rounds, each).share_of_best for rounds, each in phases)


def shares(traffic: Any, args: argparse.Namespace) -> list[float]:
    cost, rates, noise = MACHINES[args.machine]
    clock = {"noise": 0.05, "jump": 1.3} if args.noisy else {"noise": noise}
    return [
        100 * traffic(Simulation(cost, seed=seed, **clock), rates, random.Random(seed))
        for seed in range(args.seeds)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="+", choices=RULES)
    parser.add_argument("--machine", choices=MACHINES, default="steep-cpu")
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--noisy", action="store_true", help="5%% jitter and 1.3x jumps in speed")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("an interval needs at least 2 seeds")
    for traffic in (steady, burst, change):
        baseline = shares(traffic, args)
        print(f"{traffic.__name__}: {fmean(baseline):.2f} with every rule")
        for rule in args.rules:
            module, values = RULES[rule]
            with patch.multiple(module, **values):
                losses = [a - b for a, b in zip(baseline, shares(traffic, args), strict=True)]
            error = 1.96 * stdev(losses) / math.sqrt(args.seeds)
            print(f"  {fmean(losses):.2f} ± {error:.2f} lost without {rule}")


if __name__ == "__main__":
    main()
