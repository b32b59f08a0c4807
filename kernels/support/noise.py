"""Gumbel noise keyed by (seed, position, token id), in torch and in Triton.

With `S(state, i)` for output `i` (from 0) of the SplitMix64 generator started at `state`:

    key  = S(S(seed, 0), position)
    bits = S(key, token id)
    u    = min(((bits >> 1) | 1) / 2**63, 1 - 2**-24)
    g    = -log(-log(1 - u))

The tokens that win have a small `u`, which is where a float is densest. So the upper tail is true
out to g = 43.7, where a 24-bit uniform would stop at 16.6. The integers are the same on every
device; `g` agrees to float32 rounding.

Seeded outputs follow from this definition. Changing it changes them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# SplitMix64's constants, as signed integers because torch has no uint64 arithmetic.
_GAMMA = tl.constexpr(0x9E3779B97F4A7C15 - 2**64)
_MIX_1 = tl.constexpr(0xBF58476D1CE4E5B9 - 2**64)
_MIX_2 = tl.constexpr(0x94D049BB133111EB - 2**64)

_UNIT = tl.constexpr(2.0**-63)
_BELOW_ONE = tl.constexpr(1 - 2.0**-24)


def _shift_right(x: Tensor, count: int) -> Tensor:
    """A logical shift: torch's own copies the sign bit."""
    return (x >> count).bitwise_and_((1 << (64 - count)) - 1)


def splitmix_reference(state: Tensor, index: Tensor) -> Tensor:
    """Output `index` of SplitMix64 started at `state`. Both are int64, and they broadcast."""
    x = torch.add(state + _GAMMA.value, index, alpha=_GAMMA.value)
    x.bitwise_xor_(_shift_right(x, 30)).mul_(_MIX_1.value)
    x.bitwise_xor_(_shift_right(x, 27)).mul_(_MIX_2.value)
    return x.bitwise_xor_(_shift_right(x, 31))


def noise_key_reference(seeds: Tensor, positions: Tensor) -> Tensor:
    """The int64 key of each draw."""
    return splitmix_reference(splitmix_reference(seeds, torch.zeros_like(seeds)), positions)


def uniform_reference(keys: Tensor, token_ids: Tensor) -> Tensor:
    """The float32 `u` of `token_ids` under `keys`. Both are int64, and they broadcast."""
    odd = _shift_right(splitmix_reference(keys, token_ids), 1).bitwise_or_(1)
    return odd.float().mul_(_UNIT.value).clamp_(max=_BELOW_ONE.value)


def gumbel_reference(u: Tensor) -> Tensor:
    """The noise `g` that belongs to `u`."""
    return -torch.log(-torch.log1p(-u))


@triton.jit
def _xor_shift(x: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return x ^ (x.to(tl.uint64) >> COUNT).to(tl.int64)


@triton.jit
def splitmix(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`splitmix_reference`, inside a kernel."""
    x = state + _GAMMA + index.to(tl.int64) * _GAMMA
    x = _xor_shift(x, 30) * _MIX_1
    x = _xor_shift(x, 27) * _MIX_2
    return _xor_shift(x, 31)


@triton.jit
def noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """`noise_key_reference`, inside a kernel."""
    return splitmix(splitmix(seed, tl.zeros_like(seed)), position)


@triton.jit
def uniform(key: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """`uniform_reference`, inside a kernel."""
    odd = (splitmix(key, token_ids).to(tl.uint64) >> 1).to(tl.int64) | 1
    return tl.minimum(odd.to(tl.float32) * _UNIT, _BELOW_ONE)


@triton.jit
def gumbel(u: tl.tensor) -> tl.tensor:
    """`gumbel_reference`, inside a kernel."""
    # Triton has no portable log1p. But log(1 - u) / u varies so slowly that it may be taken at the
    # nearest u for which 1 - u is exact.
    rest = tl.minimum(1 - u, _BELOW_ONE)
    return -tl.log(u * (tl.log(rest) / (rest - 1)))
