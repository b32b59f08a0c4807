"""Select the launch profile: the rules that apply to one model on one set of GPUs. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sgl_eagle.launch.hardware import GB, Hardware
from sgl_eagle.launch.nodes import node_name
from sgl_eagle.launch.options import Options, SglangFlags
from sgl_eagle.launch.profile_rules import (
    BACKEND_FLAGS,
    FAMILIES,
    PLACEMENT_FLAGS,
    RULES,
    TP_RULES,
    Rule,
)
from sgl_eagle.memory.model_specs import ModelSpec

# Shares of a GPU's memory. SGLang gives the weights and the KV cache about 0.85 together.
# So weights above the first share do not fit, and those within the second leave a useful KV cache.
_MAX_WEIGHT_SHARE, _TARGET_WEIGHT_SHARE = 0.85, 0.75
_TRTLLM_HEAD_SIZES = (64, 128, 256)
# Attention backends that run only one kind of attention.
_RUNS_ONLY = {"trtllm_mla": "mla", "cutedsl_mla": "mla", "flashmla": "mla", "dsa": "sparse"}


@dataclass(frozen=True)
class Setting:
    name: str
    value: str | None
    reason: str
    source: str
    # The user's flag or variable because of which this is not set.
    overridden_by: str | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"

    def explain(self) -> str:
        if self.overridden_by:
            whose = "yours" if self.overridden_by == self.name else f"your {self.overridden_by}"
            return f"{self} is left out: {whose} wins."
        return f"{self}: {self.reason} ({self.source})"


@dataclass(frozen=True)
class LaunchProfile:
    """The corrections to SGLang's defaults. Off CUDA there are none, and no name."""

    name: str | None = None
    settings: tuple[Setting, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def _applied(self) -> list[Setting]:
        return [setting for setting in self.settings if not setting.overridden_by]

    @property
    def flags(self) -> list[str]:
        return [str(setting) for setting in self._applied if setting.name.startswith("--")]

    @property
    def environment(self) -> dict[str, str]:
        return {s.name: str(s.value) for s in self._applied if not s.name.startswith("--")}

    @property
    def tp_size(self) -> int | None:
        return next((int(str(s.value)) for s in self._applied if s.name == "--tp-size"), None)

    def with_request_limit(self, limit: int) -> "LaunchProfile":
        """The server lowers its own default to fit speculation, but would keep a profile's."""
        reason = "Every batch is drafted, and speculation's memory allows no more."
        settings = (
            replace(each, value=str(limit), reason=reason, source="speculative/eagle_worker_v2.py")
            if each.name == "--max-running-requests"
            else each
            for each in self.settings
        )
        return replace(self, settings=tuple(settings))


def _family(model: ModelSpec) -> str | None:
    """A much smaller model with a family's architecture does not get the family's rules."""
    family, least = FAMILIES.get(model.architecture or "", (None, 0))
    fits = (model.weights is None or model.weights >= least * GB) and model.splits_over(8)
    return family if fits or not least else None


def _fitting_tp(
    weights: int, model: ModelSpec, drafter: ModelSpec | None, hardware: Hardware
) -> int:
    """One GPU if the weights fit it. Else the fewest that leave a KV cache, or all there are."""
    memory = min(gpu.memory for gpu in hardware.gpus)
    # A drafter's weights come out of the KV cache, which is small already near the larger share.
    if weights <= (_TARGET_WEIGHT_SHARE if drafter else _MAX_WEIGHT_SHARE) * memory:
        return 1
    counts = [n for n in (1, 2, 4, 8, 16) if n <= len(hardware.gpus) and model.splits_over(n)]
    return next((n for n in counts if weights <= _TARGET_WEIGHT_SHARE * memory * n), counts[-1])


def _inherited_backend(flags: SglangFlags, model: ModelSpec, sm: int) -> str | None:
    """The one kind of attention that the target's backend runs, if it runs only one."""
    named = [flags.get(flag) for flag in BACKEND_FLAGS]
    for backend in named:
        if backend in _RUNS_ONLY:
            return _RUNS_ONLY[backend]
    if any(named):
        return None
    if model.attention == "sparse" or (model.attention == "mla" and sm // 10 == 10):
        return model.attention
    return None


def _suits_trtllm(topk: int | None, flags: SglangFlags, drafter: ModelSpec) -> bool:
    """trtllm_mha takes no draft tree and no sliding window, and would change a given page size."""
    others = ("--page-size", "--speculative-draft-window-size")
    plain = topk in (None, 1) and not any(flag in flags for flag in others)
    return plain and drafter.head_size in _TRTLLM_HEAD_SIZES


def _overrider(rule: Rule, flags: SglangFlags, environment: Mapping[str, str]) -> str | None:
    for name in (rule.name, *rule.overridden_by):
        value = flags.get(name) if name.startswith("--") else environment.get(name)
        switched_off = value in ("", "0") and name != rule.name and not name.startswith("--")
        if value is not None and not switched_off:
            return name
    return None


def _settings(
    rules: Iterable[Rule], facts: dict[str, Any], flags: SglangFlags, environment: Mapping[str, str]
) -> tuple[Setting, ...]:
    settings: dict[str, Setting] = {}
    for rule in rules:
        if rule.name not in settings and all(facts[f] in ok for f, ok in rule.when.items()):
            value, reason = rule.value and rule.value.format(**facts), rule.reason.format(**facts)
            by = _overrider(rule, flags, environment)
            settings[rule.name] = Setting(rule.name, value, reason, rule.source, by)
    return tuple(settings.values())


def _warnings(facts: dict[str, Any], flags: SglangFlags, hardware: Hardware) -> tuple[str, ...]:
    tp, count = facts["tp"], len(hardware.gpus)
    if tp <= count or any(flag in flags for flag in PLACEMENT_FLAGS):
        return ()
    return (f"--tp-size {tp} needs {tp} GPUs, and there are {count}.",)


def select_profile(
    options: Options,
    hardware: Hardware,
    model: ModelSpec,
    drafter: ModelSpec | None,
    environment: Mapping[str, str],
    added: Sequence[str] = (),
    only_copies: bool = False,
) -> LaunchProfile:
    """`drafter` is the EAGLE-3 drafter, if there is one. `environment` is the user's.

    The rules give way to flags that earlier steps have `added`, as they do to the user's.
    """
    flags = options.sglang_flags.followed_by(added)
    quantizes = flags.get("--quantization") not in (None, "unquant")
    # Weights that are quantised on loading are of no known size.
    weights = 0 if quantizes and not model.quantization else model.weights or 0
    sm = hardware.gpus[0].sm
    facts: dict[str, Any] = {
        "node": node_name(hardware),
        "nodes": options.nnodes,
        "sm": sm,
        "link": hardware.link and hardware.link.name,
        "family": _family(model),
        "attention": model.attention,
        "weights_gb": round(weights / GB),
        "fitting_tp": _fitting_tp(weights, model, drafter, hardware),
        "quantization_flag": quantizes,
        "inherits": _inherited_backend(flags, model, sm),
        "drafter": drafter and drafter.attention,
        "drafter_quantized": drafter and drafter.quantization is not None,
        "dense_drafts": (drafter.attention == "dense") if drafter else only_copies,
        "trtllm": _suits_trtllm(options.topk, flags, drafter or model),
    }
    tp_settings = _settings(TP_RULES, facts, flags, environment)
    facts["tp"] = LaunchProfile(settings=tp_settings).tp_size or options.tp_size
    name = " ".join(filter(None, [facts["family"] or model.architecture, model.quantization]))
    return LaunchProfile(
        f"{name or 'an unknown model'} on {facts['node']}",
        (*tp_settings, *_settings(RULES, facts, flags, environment)),
        _warnings(facts, flags, hardware),
    )
