"""Make a launch's memory plan, refuse weights that cannot fit, and put the rest into words."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.launch.fit.defaults import Defaults
from sgl_eagle.launch.options import Options
from sgl_eagle.memory.model_specs import ModelSpec
from sgl_eagle.memory.plan import CONTEXT_BYTES, MemoryPlan, plan_memory, weights_per_gpu
from sgl_eagle.memory.speculation import DEFAULT_BUDGET_GIB, GIB, Speculation

# With these, the GPUs do not hold the weights that the files describe.
_OTHER_WEIGHTS = (
    *("--cpu-offload-gb", "--offload-group-size", "--kt-weight-path", "--enable-paged-experts"),
    "--json-model-override-args",
)
# The least share of their size that the weights are sure to take: as stored, and as estimated.
_SURE_STORED, _SURE_ESTIMATED = 0.97, 0.85
# Less than this beside the pools is unlikely to hold a prefill's activations and the graphs.
_LEAST_FREE = 2 * GIB


@dataclass(frozen=True)
class Fit:
    # None if the files or the flags leave the sizes unknown.
    plan: MemoryPlan | None = None
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The largest batch that is drafted, if that is not every batch that plain serving would run.
    drafted_batch: int | None = None
    # The --max-running-requests that holds a batch to that, where the depth cannot switch.
    request_limit: int | None = None
    # Those that the budget holds, and the most tokens that a round verifies for a request.
    wide_depths: Sequence[int] = ()
    widest_round: int | None = None

    def as_json(self) -> dict[str, object] | None:
        if (plan := self.plan) is None:
            return None
        sizes = {
            "weights": plan.weights,
            "drafter": plan.drafter,
            "kv_cache": plan.kv_cache,
            "speculation": plan.speculation.total,
            "speculation_buffers": plan.speculation.buffers,
            "runtime": plan.runtime,
            "free": plan.free,
            "total": plan.total,
        }
        report = {f"{name}_gib": round(size / GIB, 2) for name, size in sizes.items()}
        return {
            **report,
            "kv_tokens": plan.kv_tokens,
            "largest_drafted_batch": self.drafted_batch,
            "widest_round": self.widest_round,
        }


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def _why_unknown(defaults: Defaults) -> str | None:
    model, flags = defaults.model, defaults.flags
    if flag := next((flag for flag in _OTHER_WEIGHTS if flag in flags), None):
        return f"{flag} changes what the GPUs hold"
    if flags.get("--quantization") not in (None, "unquant") and not model.quantization:
        return "the weights are quantised as they load"
    return None if model.weights else "the model's files do not give the size of its weights"


def _refuse_weights(name: str, defaults: Defaults, gpus: int) -> None:
    model, pools, serving = defaults.model, defaults.pools(), defaults.serving(False)
    sure = _SURE_STORED if model.is_weighed else _SURE_ESTIMATED
    each = weights_per_gpu(serving, pools)
    least = each * sure
    if model.quantization and model.parts:
        # A quantised checkpoint's index may still give the size of its original.
        estimated = replace(serving, model=replace(model, weights=model.parts.total))
        if each > 1.5 * (estimate := weights_per_gpu(estimated, pools)):
            least = estimate * _SURE_ESTIMATED
    if least <= pools.memory:
        return
    ranks = pools.tp_size * pools.pp_size
    more = f"Raise --tp-size, as this machine has {gpus} GPUs" if ranks < gpus else "Use more GPUs"
    raise SglEagleError(
        f"too little GPU memory: the weights of {name} take about {_gib(model.weights or 0)}. "
        f"On {ranks} GPU{'s' * (ranks > 1)} that is {_gib(each)} each, and each has "
        f"{_gib(pools.memory)}. {more}, or serve a smaller or quantised checkpoint."
    )


def _budget(options: Options) -> int:
    return int((options.speculation_memory or DEFAULT_BUDGET_GIB) * GIB)


def _drafted_batch(options: Options, speculation: Speculation, limit_is_given: bool) -> int:
    batch = speculation.largest_batch(_budget(options))
    if not batch and options.speculation_memory:
        raise SglEagleError(
            f"drafting for one request takes {speculation.footprint(1).total / GIB:.2f} GiB of "
            f"each GPU, and --speculation-memory is {options.speculation_memory:g}. Raise it."
        )
    if not speculation.switches:
        return speculation.target.request_limit if limit_is_given else max(batch, 1)
    return max(batch, 1) if options.threshold is None else min(max(batch, 1), options.threshold)


def _lines(
    fit: Fit, plan: MemoryPlan, model: ModelSpec, speculation: Speculation | None
) -> list[str]:
    source = "the checkpoint's size" if model.is_weighed else "the config's shapes"
    rows = [("weights", plan.weights, f"estimated from {source}")]
    if speculation and speculation.has_drafter:
        rows.append(("drafter", plan.drafter, "its weights and KV cache, estimated"))
    rows.append(("KV cache", plan.kv_cache, f"about {plan.kv_tokens:,} tokens, by what is left"))
    if speculation:
        what = f"workspaces, and an estimated {_gib(plan.speculation.graphs)} of graphs"
        rows.append(("speculation", plan.speculation.total, what))
    rows.append(("runtime", plan.runtime, "CUDA and NCCL, estimated, and decoding's tables"))
    rows.append(("free", plan.free, "for activations and plain serving's graphs"))
    lines = [f"{_gib(plan.total)} on each GPU:"]
    lines += (f"  {name:<12}{_gib(size):>10}  {what}" for name, size, what in rows)
    if fit.request_limit:
        lines.append(
            f"Every batch is drafted, so at most {fit.request_limit} requests run at once."
        )
    elif fit.drafted_batch is not None:
        lines.append(f"Batches of more than {fit.drafted_batch} requests are not drafted.")
    return lines


def _warnings(defaults: Defaults, plan: MemoryPlan, fp8: MemoryPlan, context: int) -> list[str]:
    pools, found = defaults.pools(), []
    more = "use more GPUs with --tp-size"
    if defaults.model.latent_size and plan.kv_tokens:
        more = "pass --pp-size or --attn-dp-size, as TP alone copies an MLA cache to each GPU"
    fraction = f"raise --mem-fraction-static from {pools.fraction:.2f}"
    if not plan.kv_tokens:
        if plan.weights + plan.drafter + CONTEXT_BYTES + _LEAST_FREE < pools.memory:
            more = f"{fraction}, {more}"
        found.append(
            f"about {_gib(plan.weights)} of weights on each GPU leave little or no KV cache, so "
            f"the start is likely to fail. To make room, {more} or serve a quantised checkpoint."
        )
    elif plan.kv_tokens < context:
        ways = [fraction, more]
        if fp8.kv_tokens > plan.kv_tokens:
            ways.insert(0, f"pass --kv-cache-dtype fp8_e4m3 (about {fp8.kv_tokens:,} tokens)")
        found.append(
            f"one request of the full context, {context:,} tokens, will not fit a KV cache of "
            f"about {plan.kv_tokens:,}. To hold more, {', or '.join(ways)}. Or lower "
            "--context-length."
        )
    if plan.kv_tokens and plan.free < _LEAST_FREE:
        found.append(
            f"only about {_gib(max(plan.free, 0))} of each GPU is left for activations and graphs, "
            "so the server may run out of memory. Lower --mem-fraction-static, "
            "--max-running-requests or --speculation-memory."
        )
    return found


def check_weights(name: str, defaults: Defaults, gpus: int) -> str | None:
    """Refuse the model of this name if it cannot fit. Returns why there can be no plan, if so."""
    model = defaults.model
    if reason := _why_unknown(defaults):
        return reason
    _refuse_weights(name, defaults, gpus)
    if not (model.cached_layers and model.heads and (model.latent_size or model.head_size)):
        return "the config does not give the shape of the KV cache"
    return None


def make_fit(
    defaults: Defaults, algorithm: str | None, drafter: ModelSpec | None, copies: bool
) -> Fit:
    """With an EAGLE `algorithm` and no `drafter`, the model's own MTP head drafts."""
    options, model = defaults.options, defaults.model
    fit, batch, pools = Fit(), 0, defaults.pools()
    wanted = defaults.speculation(algorithm, drafter, copies) if algorithm else None
    speculation = wanted and wanted.within(_budget(options))
    serving = speculation.target if speculation else defaults.serving(speculates=False)
    if speculation is not None:
        fit = Fit(wide_depths=speculation.wide_depths, widest_round=speculation.widest_round)
        users_limit = "--max-running-requests" in options.sglang_flags
        batch = _drafted_batch(options, speculation, users_limit)
        if batch < serving.request_limit:
            limit = None if speculation.switches else batch * (pools.tp_size // serving.ranks)
            fit = replace(fit, drafted_batch=batch, request_limit=limit)
    plan = plan_memory(serving, speculation, pools, batch)
    fp8 = replace(pools, cache_bytes=min(pools.cache_bytes, 1))
    with_fp8 = plan_memory(serving, speculation, fp8, batch)
    warnings = _warnings(defaults, plan, with_fp8, serving.context)
    if wanted and wanted.widest_round != fit.widest_round:
        warnings.append(
            f"the widest round has {fit.widest_round} tokens and not {wanted.widest_round}, to "
            "keep speculation within its budget. To have it, raise --speculation-memory."
        )
    lines = _lines(fit, plan, model, speculation)
    return replace(fit, plan=plan, lines=lines, warnings=warnings)
