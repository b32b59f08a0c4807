"""Attention heads that start out copying: where the text was like this before, what came next?

Models repeat names, code and phrases from their context, and one drafter layer can follow that: a
row's key comes from the state of its token, and its value from the token after. But either half
is useless without the other, so a short run never finds them. Here both are fitted beforehand.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_eagle.checkpoint.writer import model_type
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.train.data.batches import Batch
from sgl_eagle.train.model.draft_model import DraftModel
from sgl_eagle.train.model.network import Drafter

# The attention logit of a row that matches, and what a copied token's own logit gains.
_MATCH, _GAIN = 16.0, 10.0
# The share of a head's channels that RoPE turns slowly enough to match across a distance.
_SLOW = 5 / 8
_RIDGE = 1e-3


@dataclass
class _Moments:
    """Of what a row's query reads, and what the next row's key reads: the same token, twice."""

    query: Tensor
    key: Tensor
    both: Tensor
    output_size: Tensor


def _moments(drafter: DraftModel, sample: Iterable[Batch]) -> _Moments:
    network, layer = drafter.network, drafter.network.midlayer
    hidden, rows, sizes = network.config["hidden_size"], 0, []
    total = torch.zeros(3 * hidden, 3 * hidden, device=drafter.head.device)
    both = total.new_zeros(2 * hidden, hidden)
    for batch in sample:
        drafts = batch.drafts()
        tokens = layer.input_layernorm(drafter.embedding[batch.tokens[drafts.reads]].float())
        states = layer.hidden_norm(network.combine(batch.layers))
        pairs = torch.cat([tokens, states[drafts.rows], states[drafts.reads]], 1)
        total += pairs.T @ pairs
        rows += len(pairs)
        # What a whole sample has in common, such as its topic, tells no two of its rows apart.
        for own in pairs.split([entry.length - entry.prompt_length for entry in batch.entries]):
            query, key = (own - own.mean(0)).split(2 * hidden, 1)
            both += query.T @ key
        next(drafter.unroll(batch, drafts, 1))
        sizes.append(drafts.state.square().mean(1).sqrt())
    total /= rows
    query, key = total[:-hidden, :-hidden], total[-hidden:, -hidden:]
    return _Moments(query, key, both / rows, torch.cat(sizes).median())


def _whitener(moment: Tensor) -> Tensor:
    """Takes rows with this second moment to uncorrelated columns of unit size, largest first."""
    sizes, axes = torch.linalg.eigh(moment)
    return (axes / (sizes.clamp(min=0) + _RIDGE * sizes.mean()).sqrt()).flip(1)


def _matching(moments: _Moments, dim: int) -> tuple[Tensor, Tensor]:
    """One head's Q and K, under which the two sides agree best: canonical correlation."""
    left, right = _whitener(moments.query), _whitener(moments.key)
    u, _, v = torch.linalg.svd(left.T @ moments.both @ right, full_matrices=False)
    # The best codes go to the slowest channels, which end each half of the head.
    slow = torch.arange(dim).view(2, -1).flip(1).T.flatten()[: round(_SLOW * dim)]
    scale, hidden = (_MATCH * dim**0.5 / len(slow)) ** 0.5, len(right)
    q, k = left.new_zeros(2, dim, 2 * hidden)
    q[slow] = scale * (left @ u[:, : len(slow)]).T
    k[slow, hidden:] = scale * v[: len(slow)] @ right.T
    return q, k


def _carrying(drafter: DraftModel, width: int) -> tuple[Tensor, Tensor]:
    """V, which codes a row's token in `width` channels, and O, which raises its logit by one."""
    network, known = drafter.network, drafter.token_ids < len(drafter.embedding)
    tokens = network.midlayer.input_layernorm(drafter.embedding[drafter.token_ids[known]].float())
    # The first component is what all tokens share.
    to_code = _whitener(tokens.T @ tokens / len(tokens))[:, 1 : 1 + width]
    head = drafter.head[known].float() * network.get_parameter("norm.weight")
    inverse = torch.linalg.pinv(head.T @ head, hermitian=True, rtol=1e-6)
    o = inverse @ head.T @ (tokens @ to_code) / width
    return torch.cat([to_code.T, torch.zeros_like(to_code.T)], 1), o


@torch.no_grad()
def add_copy_heads(drafter: DraftModel, count: int, sample: Iterable[Batch], seed: int) -> None:
    """Give the drafter `count` more key heads, each with as many query heads as its others.

    All look at the same rows at first, and each carries its own part of the token there.
    """
    old, attention = drafter.network, drafter.network.midlayer.self_attn
    hidden, dim = old.config["hidden_size"], attention.dim
    if count > (most := (hidden - 1) // dim):
        raise SglEagleError(f"a drafter {hidden} wide has room for at most {most} copy heads")
    queries, keys = len(attention.q_proj.weight) // dim, len(attention.k_proj.weight) // dim
    group, moments = queries // keys, _moments(drafter, sample)
    q, k = _matching(moments, dim)
    v, o = _carrying(drafter, count * dim)
    q = q.repeat(count * group, 1)
    # Equal heads would get equal gradients, and stay equal.
    q += 0.002 * torch.randn(q.shape, generator=torch.Generator().manual_seed(seed)).to(q)
    o = o.view(hidden, count, dim).repeat_interleave(group, 1).flatten(1)
    o *= _GAIN * moments.output_size / group

    weights = old.state_dict()
    for letter, added in {"q": q, "k": k.repeat(count, 1), "v": v, "o": o}.items():
        name = f"midlayer.self_attn.{letter}_proj.weight"
        weights[name] = torch.cat([weights[name], added], 1 if letter == "o" else 0)
    heads = queries + count * group
    config = old.config | {"num_attention_heads": heads, "num_key_value_heads": keys + count}
    if config["model_type"] == "llama":
        config["model_type"] = model_type(hidden, heads)
    drafter.network = Drafter(config | {"head_dim": dim}).to(q.device)
    drafter.network.load_state_dict(weights)
