"""The speed-up over plain decoding, estimated from the rounds that ran and what they cost."""

import math
from collections import OrderedDict, deque
from statistics import median

from sgl_eagle.runtime.speculation.policy.depths import Round

# A pass loses weight by a factor of e over this many seconds of the server's work.
_WINDOW_SECONDS = 10
# The halves of a round arrive a round or two apart. An older half has lost its partner.
_MAX_PENDING = 64
# The overhead is the median of this many undrafted rounds.
_OVERHEAD_ROUNDS = 9


class SpeedupEstimator:
    """The time that plain decoding would have taken for the recent work, over the time it took.

    A round that costs c plain steps and gives each request t tokens does the work of t steps, in
    t / c times its own duration. A prefill takes both the same time, so it dilutes the gain.
    """

    def __init__(self) -> None:
        self._spent = self._plain = 0.0
        self._has_round = False
        self._overheads: deque[float] = deque(maxlen=_OVERHEAD_ROUNDS)
        self._plain_step = 1.0  # in undrafted rounds
        self._pending: OrderedDict[int, tuple[Round, dict[str, float]]] = OrderedDict()

    @property
    def value(self) -> float | None:
        return self._plain / self._spent if self._has_round and self._spent else None

    def record_prefill(self, seconds: float) -> None:
        self._add(seconds, seconds)

    def record_overhead(self, share: float) -> None:
        """The share of an undrafted round that went to the drafter and the lookup of copies."""
        self._overheads.append(share)
        self._plain_step = 1 - median(self._overheads)

    def record_time(self, round_: Round, seconds: float, cost: float) -> None:
        """`cost` is the round's, in undrafted rounds."""
        self._join(round_, seconds=seconds, steps=self._plain_step / cost)

    def record_tokens(self, round_: Round, tokens: float) -> None:
        """`tokens` is the mean over the round's requests."""
        self._join(round_, tokens=tokens)

    def _join(self, round_: Round, **half: float) -> None:
        # Rounds of one shape are equal, so identity tells them apart. The entry keeps its id taken.
        _, known = self._pending.pop(id(round_), (round_, {}))
        if not known:
            self._pending[id(round_)] = round_, half
            if len(self._pending) > _MAX_PENDING:
                self._pending.popitem(last=False)
            return
        known |= half
        self._has_round = True
        self._add(known["seconds"], known["seconds"] * known["tokens"] * known["steps"])

    def _add(self, spent: float, plain: float) -> None:
        decay = math.exp(-spent / _WINDOW_SECONDS)
        self._spent, self._plain = decay * self._spent + spent, decay * self._plain + plain
