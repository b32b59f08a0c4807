"""The real schedule and policy, driven by made-up round times and acceptance."""

import itertools
import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from sgl_eagle.runtime.speculation.policy.auto import AutoPolicy
from sgl_eagle.runtime.speculation.policy.bursts import Bursts
from sgl_eagle.runtime.speculation.policy.depths import Schedule

GOOD = [0.75, 0.7, 0.65, 0.6, 0.6, 0.6, 0.6]
FAIR = [0.48, 0.45, 0.45]
USELESS = [0.0, 0.0, 0.0]
LONG = 21_000
# The drafter's extra pass when drafting resumes, as a share of a plain round.
RESUME = 0.08


def tokens_per_round(rates, depth):
    return sum(math.prod(rates[:position]) for position in range(depth + 1))


def kimi(batch, context, depth):
    """Gives the speedups at depth 3 that were published for Kimi-K2.6 on 8x RTX PRO 6000.

    They are 1.23, 1.48 and 0.94 at 1, 16 and 128 requests, and 0.89 at 32 with a long context
    (local-inference-lab/rtx6kpro). The rest is interpolated. The first draft costs the most.
    """
    speedup = np.interp(math.log2(batch), [0, 4, 7], [1.23, 1.48, 0.94])
    speedup *= (0.89 / 1.3) ** (context / LONG)
    extra = tokens_per_round(GOOD, 3) / speedup - 1
    return 0.012 * batch**0.5 * (1 + extra * (depth / 3) ** 0.8)


def dense_gpu(batch, context, depth):
    """Bound by memory up to 160 rows, and by arithmetic above."""
    return 0.008 * max(1, batch * (depth + 1) / 160) + 0.0005 * depth + 2e-8 * batch * context


def launch_bound_gpu(batch, context, depth):
    """Drafting at all costs so much that depth 1 loses to both depth 0 and depth 3."""
    return 0.004 * (1 + (0.85 + (0.03 + batch / 300) * depth if depth else 0))


def cpu(batch, context, depth):
    return 0.030 + 0.0017 * batch * (depth + 1) + 0.0015 * batch + 0.002 * depth


def steep_cpu(batch, context, depth):
    """Bound by memory up to 15 rows, so drafting stops paying at about 8 requests."""
    rows = batch * (depth + 1)
    drafting = 3 + depth * (1.3 + 0.17 * batch) + 0.05 * rows if depth else 0
    return ((30**4 + (2 * rows) ** 4) ** 0.25 + 2.5 + 0.25 * batch + 0.08 * rows + drafting) / 1000


# Each machine has a cost curve, acceptance rates by position, and its clock's standard deviation.
MACHINES = {
    "kimi": (kimi, GOOD, 0.02),
    "dense": (dense_gpu, GOOD, 0.02),
    "launch-bound": (launch_bound_gpu, GOOD, 0.03),
    "cpu": (cpu, FAIR, 0.08),
    "steep-cpu": (steep_cpu, [0.53, 0.53, 0.57], 0.03),
}


@dataclass
class SimulatedRun:
    tokens: int = 0
    seconds: float = 0
    switches: int = 0
    depths: Counter = field(default_factory=Counter)
    # The same rounds' time per token at each fixed depth, in expectation.
    fixed_seconds: Counter = field(default_factory=Counter)

    @property
    def share_of_best(self):
        return min(self.fixed_seconds.values()) / self.seconds


class Simulation:
    """`cost(batch, context, depth)` gives seconds. Results reach the policy `delay` rounds late.

    A noisy neighbour comes and goes, and slows the machine by the factor `jump`. The first round
    at a new depth reads longer by the factor `cold`.
    """

    def __init__(
        self, cost, *, deepest=3, threshold=None, noise=0.02, delay=1, seed=0, jump=1, cold=1
    ):
        self._jump, self._cold = jump, cold
        self._crowded, self._warm_depth = False, None
        self._cost = cache(lambda *point: float(cost(*point)))
        self._deepest, self._noise, self._delay = deepest, noise, delay
        self._rng = random.Random(seed)
        self._policy = AutoPolicy(deepest)
        self._bursts = Bursts(deepest)
        self._schedule = Schedule(self._decide, threshold)
        self._names = itertools.count()
        self._in_flight = deque()
        self._slowness = 0
        self._depth = None

    def _decide(self, load):
        return self._policy.decide(load, self._bursts.tail_penalty())

    def _accepted(self, rates, count):
        """`count` draws of the number of accepted drafts, in a chain with these rates."""
        uniform, draws = self._rng.random, []
        for _ in range(count):
            accepted = 0
            for rate in rates:
                if uniform() >= rate:
                    break
                accepted += 1
            draws.append(accepted)
        return draws

    def _disturbance(self, depth):
        """The machine's speed wanders, each round jitters, and now and then one stalls."""
        self._slowness = 0.99 * self._slowness + self._rng.gauss(0, self._noise / 5)
        stall = 3 if self._rng.random() < 0.01 else 1
        if self._jump != 1 and self._rng.random() < 0.08:
            self._crowded = not self._crowded
        crowding = self._jump if self._crowded else 1
        cold, self._warm_depth = (1 if depth == self._warm_depth else self._cold), depth
        return stall * crowding * cold * math.exp(self._slowness + self._rng.gauss(0, self._noise))

    def _round(self, left, accept, context):
        """Returns the depth, the seconds and `accept(depth)`: each request's accepted drafts."""
        self._bursts.record(left)
        round_ = self._schedule.next_round([context] * len(left))
        seconds = self._cost(len(left), context, round_.depth)
        if round_.depth and self._warm_depth == 0:
            seconds += RESUME * self._cost(len(left), context, 0)
        accepted = accept(round_.depth)
        self._in_flight.append((round_, accepted, seconds * self._disturbance(round_.depth)))
        if len(self._in_flight) > self._delay:
            ended, counts, measured = self._in_flight.popleft()
            if ended.load is not None:
                self._policy.record_acceptance(ended.load, ended.depth, counts)
                self._policy.record_time(ended.load, ended.depth, measured)
        return round_.depth, seconds, accepted

    def texts(self, requests, rates, tokens):
        """For each request and token, the drafts that would be accepted there. Requests differ."""
        offsets = [self._rng.gauss(0, 0.08) for _ in range(requests)]
        own = [[rate + offset for rate in rates[: self._deepest]] for offset in offsets]
        return [self._accepted(each, tokens) for each in own]

    def burst(self, texts, fixed=None, context=300):
        """Seconds until the last of these requests is written, by the policy or a fixed depth."""
        if fixed is not None:
            return self._fixed_burst(texts, fixed, context)
        texts = {next(self._names): text for text in texts}
        left, total = {request: len(text) for request, text in texts.items()}, 0

        def accept(depth):
            runs = [texts[request][-n] for request, n in left.items()]
            return [run if run < depth else depth for run in runs]

        while left:
            _, seconds, accepted = self._round(left, accept, context)
            total += seconds
            after = zip(left.items(), accepted, strict=True)
            left = {request: n - 1 - run for (request, n), run in after if n > 1 + run}
        return total

    def _fixed_burst(self, texts, depth, context):
        """At a fixed depth no request affects another, so each one's rounds are counted alone."""
        ending_after = Counter()
        for text in texts:
            position, rounds, length = 0, 0, len(text)
            while position < length:
                run = text[position]
                position += 1 + (run if run < depth else depth)
                rounds += 1
            ending_after[rounds] += 1
        batch, total = len(texts), 0
        for rounds in range(1, max(ending_after) + 1):
            total += self._cost(batch, context, depth)
            batch -= ending_after.get(rounds, 0)
        return total

    def run(self, batches, rates, context=300):
        """One round for each batch size. The outcome is in expectation, given the depths chosen."""
        outcome = SimulatedRun()
        tokens = [tokens_per_round(rates, depth) for depth in range(self._deepest + 1)]
        for batch, repeats in itertools.groupby(batches):
            endless = dict.fromkeys(range(batch), 10**9)
            costs = [self._cost(batch, context, fixed) for fixed in range(self._deepest + 1)]

            def accept(depth, batch=batch):
                return self._accepted(rates[:depth], batch)

            for _ in repeats:
                depth, seconds, _ = self._round(endless, accept, context)
                outcome.tokens += batch * tokens[depth]
                outcome.seconds += seconds
                outcome.depths[depth] += 1
                outcome.switches += self._depth not in (None, depth)
                self._depth = depth
                for fixed, cost in enumerate(costs):
                    outcome.fixed_seconds[fixed] += tokens[depth] / tokens[fixed] * cost
        return outcome
