"""The memory plan as `serve` gives it. `tests/memory/` compares its sizes with SGLang's."""

import json
import random
import re

import pytest

from sgl_eagle.cli import dry_run
from sgl_eagle.cli.main import main
from support.large_models import CONFIGS, write_configs

RTX, B200 = "--hardware=rtx-pro-6000x8", "--hardware=b200x8"
PARTS = ("weights", "drafter", "kv_cache", "speculation", "runtime", "free")


@pytest.fixture
def serve(tmp_path, monkeypatch, capsys):
    """A dry run's report, with its remarks by topic. Or its exit status and error."""
    monkeypatch.chdir(write_configs(tmp_path))
    monkeypatch.setattr(dry_run, "try_flags", lambda *_: None)  # SGLang takes seconds to import.

    def run(line):
        status = main(["serve", *line.split(), "--dry-run", "--json"])
        output = capsys.readouterr()
        if status:
            return status, output.err
        report = json.loads(output.out)
        for topic in ("speculation", "warning"):
            texts = [remark["text"] for remark in report["remarks"] if remark["topic"] == topic]
            report[topic] = " ".join(texts)
        return report

    return run


def test_the_parts_add_up_to_the_gpu(serve):
    memory = serve(f"kimi --drafter mla-drafter {RTX}")["memory"]
    assert sum(memory[f"{part}_gib"] for part in PARTS) == pytest.approx(95.59, abs=0.03)
    assert all(memory[f"{part}_gib"] > 0 for part in PARTS)
    assert memory["kv_cache_gib"] == pytest.approx(
        memory["kv_tokens"] * 61 * 1152 / 2**30, abs=0.01
    )


def test_plain_serving_has_no_drafter_and_a_cpu_has_no_plan(serve, tmp_path):
    memory = serve(f"kimi --drafter mla-drafter --speculation off {RTX}")["memory"]
    assert (memory["drafter_gib"], memory["speculation_gib"]) == (0, 0)
    assert memory["largest_drafted_batch"] is None
    tiny = CONFIGS["qwen-32b"] | {"num_hidden_layers": 1, "vocab_size": 8}
    (tmp_path / "qwen-32b/config.json").write_text(json.dumps(tiny))
    assert serve("qwen-32b --hardware=cpu")["memory"] is None


def test_a_context_that_does_not_fit_is_a_warning_with_what_helps(serve):
    plain = serve(f"kimi {RTX}")
    fp8 = serve(f"kimi {RTX} --kv-cache-dtype fp8_e4m3")
    tokens = fp8["memory"]["kv_tokens"]
    assert tokens // 2 == plain["memory"]["kv_tokens"]
    assert "full context, 262,144 tokens, will not fit" in plain["warning"]
    assert f"--kv-cache-dtype fp8_e4m3 (about {tokens:,} tokens)" in plain["warning"]
    assert "will not fit" in fp8["warning"] and "fp8" not in fp8["warning"]
    for flags in (f"{RTX} --context-length 100k", f"{RTX} --context-length=64Ki", B200):
        assert serve(f"kimi {flags}")["warning"] == ""


def test_too_little_beside_the_pools_is_a_warning(serve):
    assert "may run out of memory" in serve(f"glm {RTX} --mem-fraction-static 0.99")["warning"]
    assert "raise --mem-fraction" in serve(f"kimi {RTX} --mem-fraction-static 0.7")["warning"]


def test_the_budget_and_the_threshold_both_bound_the_drafted_batch(serve):
    def memory(flags):
        return serve(f"glm --drafter glm-mla-drafter {RTX} {flags}")["memory"]

    small, default, large = (memory(f"--speculation-memory {size}") for size in (2, 3, 8))
    assert default == memory("")
    batches = [each["largest_drafted_batch"] for each in (small, default, large)]
    assert batches[0] < batches[1] < batches[2]
    assert small["speculation_gib"] <= 2 < default["speculation_gib"] <= 3
    held = memory("--speculative-disable-batch-threshold 4")
    assert held["largest_drafted_batch"] == 4 and held["speculation_gib"] < 2


def test_copy_drafts_are_paid_for_within_the_budget(serve):
    line = f"glm --drafter glm-mla-drafter {RTX}"
    flags = "--copy-drafts off", "--speculative-num-draft-tokens 4", ""
    plans = [serve(f"{line} {each}")["memory"] for each in flags]
    assert [plan["widest_round"] for plan in plans] == [4, 4, 8]
    assert plans[0]["speculation_gib"] < plans[1]["speculation_gib"]
    assert plans[2]["largest_drafted_batch"] < plans[0]["largest_drafted_batch"]
    assert max(plan["speculation_gib"] for plan in plans) <= 3


def test_copying_alone_leaves_the_kv_cache_whole(serve):
    copy, plain = (serve(f"glm {RTX} {flags}")["memory"] for flags in ("--drafter copy", ""))
    assert (copy["drafter_gib"], copy["kv_tokens"]) == (0, plain["kv_tokens"])
    assert 0 < copy["speculation_gib"] <= 3


def test_a_wide_round_is_given_up_before_a_budget_is_refused(serve):
    line = f"kimi --drafter llama-drafter {RTX} --speculation-memory"
    least = float(re.search(r"takes ([\d.]+) GiB", serve(f"{line} 0.01")[1])[1])
    report = serve(f"{line} {least + 0.015}")
    assert report["memory"]["widest_round"] < 16
    assert "tokens and not 16, to keep speculation within its budget" in report["warning"]


def test_a_fixed_depth_lowers_the_profiles_request_limit_but_not_the_users(serve):
    line = f"kimi --drafter llama-drafter {RTX} --speculative-eagle-topk 4"
    report = serve(line)
    assert (
        f"--max-running-requests={report['memory']['largest_drafted_batch']}" in report["command"]
    )
    assert report["memory"]["speculation_gib"] <= 3
    report = serve(f"{line} --max-running-requests 128")
    assert report["command"][-1] == "128" and report["memory"]["speculation_gib"] > 3


def test_the_stock_worker_runs_no_fewer_requests_than_sglang_would(serve):
    line = f"kimi --drafter llama-drafter {RTX} --worker stock --speculative-adaptive"
    assert "--max-running-requests=48" in serve(line)["command"]
    assert serve(f"{line} --speculation-memory 3")["memory"]["largest_drafted_batch"] < 48


@pytest.mark.parametrize("size", ["0", "-1", "nan", "inf", "3GB"])
def test_a_budget_is_a_positive_number(serve, size):
    status, error = serve(f"kimi --drafter mla-drafter {RTX} --speculation-memory={size}")
    assert status == 2 and f"positive number of GiB, such as 2.5, not {size}" in error


def test_a_budget_too_small_for_one_request_is_refused(serve):
    status, error = serve(f"kimi --drafter llama-drafter {RTX} --speculation-memory 0.1")
    assert status == 1 and "--speculation-memory is 0.1. Raise it." in error


def test_a_budget_reaches_sglang_from_a_config_file(serve, tmp_path):
    (tmp_path / "c.yaml").write_text("eagle-memory-budget: 1.5\n")
    report = serve(f"kimi --drafter mla-drafter {RTX} --config c.yaml")
    assert "--eagle-memory-budget=1.5" in report["command"]
    assert report["memory"]["speculation_gib"] <= 1.5


def test_an_mtp_head_tunes_its_depth_where_it_is_known_to_switch(serve):
    line = f"glm {B200} --speculative-algorithm NEXTN"
    assert "own MTP head, the fastest depth from 0 to 3" in serve(line)["speculation"]
    assert "fixed depth 3" in serve(f"{line} --attention-backend triton")["speculation"]


def test_a_head_that_is_named_as_the_drafter_is_planned_as_one_layer(serve):
    line = f"glm {B200} --speculative-algorithm NEXTN"
    assert serve(f"{line} --drafter ./glm")["memory"] == serve(line)["memory"]


def test_another_algorithm_gets_no_plan_and_still_its_refusal(serve):
    assert serve(f"glm {B200} --speculative-algorithm NGRAM")["memory"] is None
    assert serve(f"glm {B200} --speculative-algorithm NGRAM --tp-size 1")[0] == 1


def test_no_value_of_a_flag_or_of_a_config_breaks_the_plan(serve, tmp_path):
    draw = random.Random(0)
    values = ["0", "-1", "1", "3", "7", "1e30", "nan", "x", "0.5", "2k", "99999999"]
    flags = [
        *("--context-length", "--max-running-requests", "--mem-fraction-static", "--page-size"),
        *("--attn-dp-size", "--max-total-tokens", "--cuda-graph-max-bs-decode", "--tp-size"),
        *("--chunked-prefill-size", "--pp-size", "--speculative-num-steps", "--kv-cache-dtype"),
        *("--speculative-eagle-topk", "--speculative-disable-batch-threshold"),
    ]
    for _ in range(25):
        name = draw.choice(["glm", "qwen-235b"])
        odd = {draw.choice(list(CONFIGS[name])): draw.choice([None, 0, "many", [1], -3])}
        (tmp_path / name / "config.json").write_text(json.dumps(CONFIGS[name] | odd))
        given = " ".join(f"{flag}={draw.choice(values)}" for flag in draw.sample(flags, 2))
        report = serve(f"{name} --speculative-algorithm EAGLE {RTX} {given}")
        if isinstance(report, tuple):
            assert "Traceback" not in report[1], (odd, given)
        elif memory := report["memory"]:
            assert min(memory[f"{part}_gib"] for part in PARTS[:-1]) >= 0, (odd, given)
