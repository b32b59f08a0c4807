"""The settings of `drafter train`. Each field is a flag, with its help and its range."""

from dataclasses import dataclass

from sgl_eagle.common.settings import flag

DEFAULT_VOCABULARY = 32000


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The fields' names are also keys in a training checkpoint and in a drafter's config."""

    epochs: int = flag(4, "passes over the data")
    max_steps: int | None = flag(None, "end after this many optimiser steps, if sooner", type=int)
    max_minutes: float | None = flag(
        None, "end after training for this long, if sooner", least=1e-6, type=float
    )
    vocabulary: int | None = flag(
        None,
        f"how many frequent tokens the drafter can propose (default: {DEFAULT_VOCABULARY})",
        type=int,
    )
    batch_vocabulary: int | None = flag(
        None, "take each batch's loss over only this many of those tokens", least=2, type=int
    )
    mlp_width: int | None = flag(None, "the MLP's inner size (default: the target's)", type=int)
    copy_heads: int | None = flag(
        None, "add this many key heads that start out copying from the context", type=int
    )
    unroll: int = flag(3, "draft steps trained on")
    step_weight: float = flag(0.8, "each step's weight, relative to the one before", least=0)
    follow_top: int | None = flag(
        None, "unroll a draft only while the text is among its best N tokens", most=256, type=int
    )
    teacher_temperature: float = flag(0.6, "sharpens the target's distribution", least=0.01)
    noise: float = flag(0.0, "noise on the target's states, as a share of their size", least=0)
    batch_tokens: int = flag(2048, "tokens per batch")
    accumulate: int = flag(1, "batches per optimiser step and rank")
    max_length: int = flag(8192, "longer samples are cut to this many tokens", least=2)
    optimizer: str = flag("muon", "for the matrices", choices=("muon", "adamw"))
    learning_rate: float = flag(2e-3, "the peak learning rate", least=1e-9)
    momentum: float = flag(0.95, "the matrices' momentum", least=0, most=0.9999)
    weight_decay: float = flag(0.1, "the matrices' weight decay", least=0)
    warmup: float = flag(0.02, "the share of the run in which the rate rises", least=0, most=1)
    cooldown: float = flag(1.0, "the share in which it falls to zero", least=0, most=1)
    held_out: float = flag(0.02, "the share of the prompts not trained on", least=0, most=0.9)
    seed: int = flag(0, "seeds the weights and the order of the data", least=0, most=2**63 - 1)
    checkpoint_minutes: float = flag(10.0, "time between checkpoints", least=0)
