"""In words: how a sweep was run, and what a reader must know before trusting it. Pure."""

from collections import Counter
from collections.abc import Sequence

from sgl_eagle.bench.report.summary import Row
from sgl_eagle.bench.sweep.fit import describe_fit
from sgl_eagle.bench.sweep.results import Results

_CACHE_REPORT = {"sglang": "--enable-cache-report", "vllm": "--enable-prompt-tokens-details"}


def hardware(results: Results) -> str:
    machine = results.machine
    if machine.device == "cpu":
        return f"CPU, {machine.cores} cores of {machine.cpu}"
    if machine.device is None:
        devices = {str(facts.get("device", "")).upper() for facts in results.servers.values()}
        return "running servers" + (
            f" on {min(devices)}" if all(devices) and len(devices) == 1 else ""
        )
    return ", ".join(f"{count}x {name}" for name, count in Counter(machine.gpus).items())


def title(results: Results) -> str:
    served = dict.fromkeys(str(facts.get("model")) for facts in results.servers.values())
    return f"{results.settings.model or ', '.join(served)} ({hardware(results)})"


def method(results: Results) -> str:
    settings, baseline = results.settings, results.baseline
    if len(settings.arms) == 1:
        order = "There is one arm, so nothing is compared."
    elif not results.interleaved:
        order = (
            "The arms ran in turn, one server at a time, forwards and then backwards. The "
            "intervals miss some of the machine's drift."
        )
    elif len(results.groups) == 1:
        order = "The arms were interleaved, with all servers up side by side."
    else:
        groups = "; ".join(", ".join(group[1:]) for group in results.groups)
        order = f"The arms were interleaved with {baseline} in groups: {groups}."
    prompts = f"Prompts: {settings.prompts.name} ({settings.prompts.count})"
    if replay := settings.replay:
        prompts = f"Replayed conversations: {settings.prompts.name} ({settings.prompts.count})"
        prompts += f", up to turn {replay.max_turns}" if replay.max_turns else ""
    arrivals = (
        f" Requests arrived at random, in an open loop, with up to {max(settings.concurrency)} in "
        "flight. Times count from the scheduled arrival, and a speedup is in latency per token."
    )
    return (
        f"{order} {prompts}, with replies of up to {settings.max_tokens} tokens."
        f"{arrivals if settings.request_rate else ''} Brackets hold 95% confidence intervals."
    )


def _cache_and_queue(results: Results, arm: str, rows: Sequence[Row]) -> list[str]:
    found = []
    if results.settings.replay and rows and all(row.prefix_hit_rate is None for row in rows):
        engine = str(results.servers.get(arm, {}).get("engine"))
        flag = f" Start it with {_CACHE_REPORT[engine]}." if engine in _CACHE_REPORT else ""
        found.append(f"{arm} reported no cached tokens, so its prefix hit rate is unknown.{flag}")
    if queued := [f"{r.queued} of {r.requests} at {r.level:g}/s" for r in rows if r.queued]:
        found.append(
            f"{arm}: requests waited in the client for a free user or their last turn: "
            f"{', '.join(queued)}. The wait is in their latency."
        )
    return found


def warnings(results: Results, rows: Sequence[Row]) -> list[str]:
    settings, found = results.settings, []
    if len(results.cells) < results.planned_cells:
        found.append(
            f"Unfinished: {len(results.cells)} of {results.planned_cells} cells. "
            "The same command resumes."
        )
    if aside := results.set_aside:
        found.append(
            f"An interruption set aside {len(aside)} cells, with {sum(c.failed for c in aside)} "
            "failed requests. They are in results.json, and not in these figures."
        )
    if results.replay_fit:
        found += describe_fit(results.replay_fit)
    for arm in settings.arms:
        errors: Counter[str] = Counter()
        for cell in results.cells:
            errors.update(cell.errors if cell.arm == arm.name else {})
        if errors:
            cause, count = errors.most_common(1)[0]
            found.append(f"{arm.name}: {errors.total()} requests failed, {count} with: {cause}")
        own = [row for row in rows if row.arm == arm.name]
        compared = sum(row.compared_outputs or 0 for row in own)
        if different := compared - sum(row.equal_outputs or 0 for row in own):
            found.append(
                f"{arm.name}: {different} of {compared} outputs differ from {results.baseline}'s. "
                "Rounding can do that in reduced precision, and so can another sampler."
            )
        found += _cache_and_queue(results, arm.name, own)
        if (facts := results.servers.get(arm.name)) is None:
            continue
        if (limit := facts.get("request_limit")) and limit < max(settings.concurrency):
            found.append(f"{arm.name} runs at most {limit} requests at once, and queues the rest.")
        if facts.get("prompt_cache") == "off":
            found.append(
                f"{arm.name} ran with no prompt cache, as it could not be flushed. Start it with "
                "--cache-ram 0 and --slot-save-path DIR."
            )
        elif facts.get("engine") not in ("sglang", "vllm") and "prompt_cache" not in facts:
            found.append(f"{arm.name} has no known way to flush its cache, so it was not flushed.")
    if len({str(facts.get("model")) for facts in results.servers.values()}) > 1:
        found.append("The servers name different models.")
    if results.machine.device == "gpu" and results.interleaved and len(settings.arms) > 1:
        found.append("Servers side by side can be on different GPUs, whose speeds can differ.")
    largest = max(settings.concurrency) * settings.requests_per_user
    if settings.prompts.count < largest and 0 in settings.context and not settings.replay:
        found.append(
            f"The largest cell has {largest} requests and there are {settings.prompts.count} "
            "prompts, so some repeat within it and hit the prefix cache."
        )
    return found
