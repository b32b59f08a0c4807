"""The real schedule and policy, driven by made-up round times and acceptance."""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from sgl_eagle.speculation.depths import Schedule
from sgl_eagle.speculation.policy import AutoPolicy


def tokens_per_round(chances, depth):
    return sum(math.prod(chances[:position]) for position in range(depth + 1))


@dataclass
class Outcome:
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
    """`cost(batch, context, depth)` gives seconds. Results reach the policy `delay` rounds late."""

    def __init__(self, cost, *, deepest=3, threshold=None, noise=0.02, delay=1, seed=0):
        self._cost, self._deepest, self._noise, self._delay = cost, deepest, noise, delay
        self._rng = random.Random(seed)
        self._policy = AutoPolicy(deepest)
        self._schedule = Schedule(self._policy.decide, threshold, kv_only=True)
        self._in_flight = deque()
        self._slowness = 0
        self._depth = None

    def _accepted(self, chances, depth):
        return next((n for n in range(depth) if self._rng.random() >= chances[n]), depth)

    def _disturbance(self):
        """The machine's speed wanders, each round jitters, and now and then one stalls."""
        self._slowness = 0.99 * self._slowness + self._rng.gauss(0, self._noise / 5)
        stall = 3 if self._rng.random() < 0.01 else 1
        return stall * math.exp(self._slowness + self._rng.gauss(0, self._noise))

    def run(self, batches, chances, context=300):
        """One round for each batch size. The outcome is in expectation, given the depths chosen."""
        outcome = Outcome()
        for batch in batches:
            round_ = self._schedule.next_round(range(batch), [context] * batch)
            depth = round_.depth
            seconds = self._cost(batch, context, depth)
            accepted = [self._accepted(chances, depth) for _ in range(batch)]
            self._in_flight.append((round_, accepted, seconds * self._disturbance()))
            if len(self._in_flight) > self._delay:
                ended, accepted, measured = self._in_flight.popleft()
                if ended.load is not None:
                    self._policy.record_acceptance(ended.load, ended.depth, accepted)
                    self._policy.record_time(ended.load, ended.depth, measured)

            tokens = tokens_per_round(chances, depth)
            outcome.tokens += batch * tokens
            outcome.seconds += seconds
            outcome.depths[depth] += 1
            outcome.switches += self._depth not in (None, depth)
            self._depth = depth
            for fixed in range(self._deepest + 1):
                rounds = tokens / tokens_per_round(chances, fixed)
                outcome.fixed_seconds[fixed] += rounds * self._cost(batch, context, fixed)
        return outcome
