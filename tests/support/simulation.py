"""The real schedule and policy, driven by made-up round times and acceptance."""

import itertools
import math
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from sgl_eagle.common.draft_shape import WIDE_DEPTHS, widest_batch
from sgl_eagle.runtime.speculation.policy.auto import AutoPolicy
from sgl_eagle.runtime.speculation.policy.bursts import Bursts
from sgl_eagle.runtime.speculation.policy.copies import (
    COPYING_MATCH,
    CopyEstimator,
    Lookup,
    copy_level,
)
from sgl_eagle.runtime.speculation.policy.depths import RoundShape, Schedule, policy_arms

GOOD = [0.75, 0.7, 0.65, 0.6, 0.6, 0.6, 0.6]
FAIR = [0.48, 0.45, 0.45]
USELESS = [0.0, 0.0, 0.0]
LONG = 21_000
# The drafter's extra pass when drafting resumes, as a share of a plain round.
RESUME = 0.08
# The copy kernel's. Importing it would import torch and Triton.
MAX_MATCH = 32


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
        self,
        cost,
        *,
        deepest=3,
        threshold=None,
        noise=0.02,
        delay=1,
        seed=0,
        jump=1,
        cold=1,
        arms=None,
    ):
        self._jump, self._cold = jump, cold
        self._crowded, self._warm_depth = False, None
        self._cost = cache(lambda *point: float(cost(*point)))
        self._deepest, self._noise, self._delay = deepest, noise, delay
        self._rng = random.Random(seed)
        self._arms = arms or policy_arms(deepest)
        self._policy = AutoPolicy(self._arms)
        self._bursts = Bursts(deepest)
        self._schedule = Schedule(self._arms, self._decide, threshold)
        self._names = itertools.count()
        self._in_flight = deque()
        self._slowness = 0
        self._depth = None

    def _decide(self, load):
        return self._policy.decide(load, self._schedule.streak, self._bursts.tail_penalty())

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
        depth = self._arms[round_.arm].depth
        seconds = self._cost(len(left), context, depth)
        if depth and self._warm_depth == 0:
            seconds += RESUME * self._cost(len(left), context, 0)
        accepted = accept(depth)
        self._in_flight.append((round_, accepted, seconds * self._disturbance(depth)))
        if len(self._in_flight) > self._delay:
            ended, counts, measured = self._in_flight.popleft()
            if ended.load is not None:
                self._policy.record_acceptance(ended.load, ended.arm, counts)
                self._policy.record_time(ended.load, ended.arm, measured)
        return depth, seconds, accepted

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


class Text(NamedTuple):
    """A reply, with what a lookup finds after each of its tokens."""

    # The prompt's tokens, then the reply's from `start` on.
    tokens: list[int]
    start: int
    # By position: the length and end of the latest longest earlier match of the tokens up to it.
    matches: list[tuple[int, int]]


def _text(tokens, start):
    places, lengths, matches = defaultdict(list), {}, []
    for at, token in enumerate(tokens):
        lengths = {end: min(lengths.get(end - 1, 0) + 1, MAX_MATCH) for end in places[token]}
        matches.append(max(zip(lengths.values(), lengths, strict=True), default=(0, 0)))
        places[token].append(at)
    return Text(tokens, start, matches)


def _words(rng, count):
    """By Zipf's law, so that short matches occur by chance."""
    return [int(50_000 ** rng.random()) for _ in range(count)]


@cache
def chat(seed, length=300):
    """New text, which now and then repeats a phrase of 2 to 6 tokens."""
    rng = random.Random(seed)
    tokens = _words(rng, 50)
    while len(tokens) < 50 + length:
        phrase = rng.randrange(len(tokens) - 6)
        tokens += _words(rng, rng.randint(20, 60)) + tokens[phrase : phrase + rng.randint(2, 6)]
    return _text(tokens[: 50 + length], 50)


@cache
def edit(seed, spans=(100, 100, 100), between=3):
    """The prompt again, with `between` new tokens after each of these spans."""
    rng = random.Random(seed)
    parts = [_words(rng, span) for span in spans]
    prompt = [*itertools.chain(*parts), 0]
    reply = [token for part in parts for token in part + _words(rng, between)]
    return _text(prompt + reply, len(prompt))


class CopyRound(NamedTuple):
    shape: RoundShape
    seconds: float
    # The tokens of its reply that each request had before the round.
    written: list[int]


@dataclass
class _Request:
    text: Text
    newest: int
    # By position, the drafts that the drafter would get right from there.
    right: list[int]
    run: int = 0

    @property
    def left(self):
        return len(self.text.tokens) - 1 - self.newest


class CopyingSimulation(Simulation):
    """Drives the policy as `RoundPlanner` does, on real tokens and by the copy kernel's rule.

    `cost(batch, depth, steps)` gives seconds. With `rates` of None there is no drafter.
    """

    def __init__(self, cost, rates, *, wide=WIDE_DEPTHS, **options):
        super().__init__(cost, arms=policy_arms(3, wide, drafter=rates is not None), **options)
        self._rates, self._wide = rates or [], wide
        self._copies = CopyEstimator(MAX_MATCH, max(wide, default=3))
        self._runs, self._wide_limit = [], 0
        self._last_shape = self._arms[0]

    def _decide(self, load):
        unseen = self._last_shape.depth + 1 if self._in_flight else 0
        forecast = self._copies.forecast(self._runs, unseen)
        streak, penalty = self._schedule.streak, self._bursts.tail_penalty()
        return self._policy.decide(load, streak, penalty, forecast, self._wide_limit)

    def _verify(self, request, shape):
        """The request's lookup and new tokens."""
        (tokens, start, matches), at = request.text, request.newest
        truth, (match, end) = tokens[at + 1 : at + 2 + shape.depth], matches[at]
        chain = truth[: min(request.right[at - start + 1], shape.steps)]
        chain += [-2] * (shape.steps - len(chain))
        copy = [tokens[end + 1 + k % (at - end)] if match else -1 for k in range(shape.depth + 1)]
        fork = _common_prefix(copy, chain)
        is_long = match + fork >= self._copies.min_match(shape)
        copied = match > 0 and (0 < shape.steps == fork or is_long)
        lookup = Lookup(match, fork, chain[fork] if fork < shape.steps else -1, copied, copy)
        return lookup, truth[: 1 + _common_prefix(copy[:-1] if copied else chain, truth)]

    def _learn(self, round_, requests, lookups, outputs, seconds):
        steps = self._arms[round_.arm].steps
        runs = self._copies.record(steps, lookups, outputs, [each.run for each in requests])
        for request, run in zip(requests, runs, strict=True):
            request.run = run
        if steps:
            pairs = zip(outputs, lookups, strict=True)
            accepted = [len(new) - 1 for new, lookup in pairs if lookup.match < COPYING_MATCH]
            self._policy.record_acceptance(round_.load, round_.arm, accepted)
        self._policy.record_time(round_.load, round_.arm, seconds)

    def _step(self, requests):
        batch, self._runs = len(requests), [each.run for each in requests]
        copying = copy_level(self._runs)
        fits = [depth for depth in self._wide if copying and batch <= widest_batch(depth)]
        self._wide_limit = max(fits, default=0)
        round_ = self._schedule.next_round([300] * batch, copying, self._wide_limit)
        shape = self._arms[round_.arm]
        seconds = self._cost(batch, shape.depth, shape.steps)
        if shape.steps and not self._last_shape.steps:
            seconds += RESUME * self._cost(batch, 0, 0)
        self._last_shape = shape
        written = [each.newest + 1 - each.text.start for each in requests]
        lookups, outputs = zip(*(self._verify(each, shape) for each in requests), strict=True)
        for request, new in zip(requests, outputs, strict=True):
            request.newest += len(new)
        measured = seconds * self._disturbance(shape)
        self._in_flight.append((round_, requests, lookups, outputs, measured))
        if len(self._in_flight) > self._delay:
            self._learn(*self._in_flight.popleft())
        return CopyRound(shape, seconds, written)

    def serve(self, texts, users=1):
        """The rounds in which `users` write these replies. Each starts as another ends."""
        # The drafter's luck is drawn first, so that two policies on one seed meet the same.
        luck = [self._accepted(self._rates[:3], len(text.tokens) - text.start) for text in texts]
        waiting = (
            _Request(text, text.start - 1, each) for text, each in zip(texts, luck, strict=True)
        )
        running, rounds = {}, []
        while True:
            running = {name: each for name, each in running.items() if each.left}
            running |= zip(
                self._names, itertools.islice(waiting, users - len(running)), strict=False
            )
            if not running:
                return rounds
            self._bursts.record({name: each.left for name, each in running.items()})
            rounds.append(self._step([*running.values()]))


def _common_prefix(first, second):
    shorter = min(len(first), len(second))
    return next((at for at in range(shorter) if first[at] != second[at]), shorter)
