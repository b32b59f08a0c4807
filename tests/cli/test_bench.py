"""What is settled before any server starts."""

import shutil
from pathlib import Path

import pytest

from sgl_eagle.bench.sweep.arms import running_arms, started_arms
from sgl_eagle.bench.sweep.results import begin_or_resume, load
from sgl_eagle.bench.sweep.servers import plan_arms, room_for
from sgl_eagle.cli.bench import parse_sweep, read_workload
from sgl_eagle.cli.main import main
from sgl_eagle.common.masking import hide_secrets
from sgl_eagle.launch.hardware import Gpu, Hardware
from sgl_eagle.launch.options import parse_options

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
NODE = Hardware((Gpu("B200", 180 * 10**9),) * 8, cuda_packages=True)


def settings_of(*argv):
    return read_workload(*parse_sweep([*map(str, argv), "--out=x"])).settings


def test_depths_multiply_the_fixed_depth_arms_and_off_comes_first():
    arms = started_arms(["auto", "on", "off", "stock:depth=4", "on:threshold=0"], [1, 2])
    assert [arm.name for arm in arms] == [
        *("off", "auto", "on:depth=1", "on:depth=2", "stock:depth=4"),
        *("on:threshold=0:depth=1", "on:threshold=0:depth=2"),
    ]
    assert arms[4].flags == ["--speculation=on", "--worker=stock", "--speculative-num-steps=4"]
    running = running_arms(["localhost:8000/v1", "off=http://localhost:9000"])
    assert [(arm.name, arm.url) for arm in running] == [
        ("off", "http://localhost:9000"),
        ("localhost:8000", "http://localhost:8000"),
    ]


def test_the_arms_for_copy_drafts():
    _, without, alone = started_arms(["auto:copy=off:depth=2", "copy"])
    assert without.flags == ["--speculation=auto", "--copy-drafts=off", "--speculative-num-steps=2"]
    options = parse_options(["--drafter", "mine", *alone.flags])
    assert (options.speculation, options.drafter) == ("auto", "copy")


def test_request_rates_are_the_levels():
    settings = settings_of("--request-rate=4,0.5", "--repeats=2,3")
    assert settings.levels == [(32, 0.5, 3), (32, 4, 2)]
    assert settings_of("--replay", "--request-rate=1", "--concurrency=8").levels == [(8, 1, 5)]


def test_the_built_in_sessions_go_by_no_name_or_by_builtin():
    assert settings_of("--replay") == settings_of("--replay", "builtin") != settings_of()


def test_the_command_that_began_a_released_sweep_resumes_it(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "bench" / "results_v1.json", tmp_path / "results.json")
    flags = "llama --drafter llama-drafter --api-key k --concurrency 1,4,16 --repeats 4"
    flags += " --max-tokens 24 --arms on,stock-adaptive,on:depth=1:threshold=2"
    stored = load(tmp_path)
    fresh = stored.model_copy(update={"settings": settings_of(*flags.split()), "cells": []})
    assert begin_or_resume(tmp_path, fresh, keep_groups=True).cells == stored.cells != []


def test_every_arm_gets_the_same_request_limit():
    plans = plan_arms(started_arms(["auto", "stock-adaptive"]), [], 64, False, Hardware())
    assert all("--max-running-requests=64" in plan.arguments("m", None) for plan in plans.values())
    assert [plan.drafter for plan in plans.values()] == [None, "builtin", "builtin"]


@pytest.mark.parametrize(
    ("flags", "visible", "room"),
    [
        (["--tp-size=8"], "", 1),
        (["--tp-size=2"], "", 4),
        (["--tp-size=2", "--dp-size=2"], "", 2),
        (["--tp-size=2"], "4,5,6", 1),
        (["--base-gpu-id=3"], "", 1),
    ],
)
def test_servers_share_a_node_only_on_gpus_of_their_own(monkeypatch, flags, visible, room):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    plans = plan_arms(started_arms(["stock"]), flags, 1, True, NODE)
    assert room_for(plans["off"], NODE) == room


def test_secrets_are_hidden():
    flags = "--api-key k1 --admin-api-key=k2 --api-k k3 --ssl-keyfile-password -k4 --x=s3://u:k5@h"
    harmless = ["--max-total-tokens", "9", "--tokenizer-path=t"]
    hidden = hide_secrets([*flags.split(), *harmless])
    assert not any(f"k{number}" in " ".join(hidden) for number in range(1, 6))
    assert hidden[-3:] == harmless


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_command_line_wins_over_a_definition(tmp_path, encoding):
    path = tmp_path / "flags"
    text = "# Mine\r\nbig --tp-size 2 \\\r\n--concurrency 8,2 --repeats 3,5  # few\r\n--seed 4"
    path.write_bytes(text.encode(encoding))
    settings = settings_of("small", "--definition", path, "--seed=7", "--dtype", "half")
    assert (settings.model, settings.seed) == ("small", 7)
    assert (settings.concurrency, settings.repeats) == ([2, 8], [5, 3])
    assert settings.serve_flags == ["--tp-size", "2", "--dtype", "half"]


def test_the_shipped_definitions_are_read(monkeypatch):
    monkeypatch.chdir(BENCHMARKS.parent)
    edits = settings_of("--definition", "benchmarks/configs/edits.flags")
    assert edits.repeats == [edits.prompts.count] == [24]
    assert settings_of("--definition", "benchmarks/configs/replay.flags").replay
    assert settings_of("--definition", BENCHMARKS / "cpu.flags").concurrency[-1] == 64
    kimi = settings_of("--definition", BENCHMARKS / "kimi-8gpu.flags")
    flags = [f"--model={kimi.model}", *kimi.serve_flags]
    plans = plan_arms(kimi.arms, flags, 64, True, NODE)
    assert (plans["on"].options.tp_size, "Kimi" in plans["on"].model) == (8, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--arms fast", "unknown arm 'fast'"),
        ("--arms on:depth=0", "at least 1"),
        ("--arms on:2", "expected depth=N"),
        ("--arms stock:threshold=4", "only on, auto, copy take a threshold"),
        ("--arms auto:copy=1", "copy=on|off, not 'copy=1'"),
        ("--arms copy:copy=off", "only on, auto take a copy setting"),
        ("--arms auto:copy=on:copy=off", "copy is set twice"),
        ("--replay --prompts mine.txt", "--prompts does not go with --replay"),
        ("--replay --context 0,500", "--context does not go with --replay"),
        ("--replay --requests-per-user 2", "Use --max-turns"),
        ("--max-turns 2", "Add --replay"),
        ("--replay --prompt-column text", "--prompt-column needs a file"),
        ("--request-rate 2 --concurrency 1,4", "takes one --concurrency"),
        ("--request-rate 0", "not '0'"),
        ("--request-rate inf", "not 'inf'"),
        ("--arms stock --speculative-disable-batch-threshold 4", "on:threshold=4,stock"),
        ("--arms stock --temperature 0,0.6 --device cpu", "would decode greedily"),
        ("--arms auto --depth 2", "--depth applies to"),
        ("--speculation off", "the arms set it"),
        ("--port 8000", "use --url"),
        ("/some/model --device cpu", "needs a drafter"),
        ("--definition /dev/null", "holds no flags"),
        ("--repeats 2,3", "one for each of the 4 levels"),
        ("--concurrency 1,0", "not '0'"),
        ("--concurrency 2,2", "twice"),
        ("--concurrency 1 2 4", "Lists take commas"),
        ("--temperature nan", "not 'nan'"),
        ("--url 127.0.0.1:1 --tp-size 2", "--tp-size does not go with --url"),
        ("--url 127.0.0.1:1 --url 127.0.0.1:1", "one name"),
    ],
)
def test_wrong_usage_is_named_and_writes_nothing(tmp_path, capsys, flags, cause):
    try:
        status = main(["bench", "sweep", "--out", str(tmp_path / "out"), *flags.split()])
    except SystemExit as stop:
        status = stop.code
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert cause in capsys.readouterr().err


def test_a_folder_of_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "report.html").write_text("mine")
    assert main(["bench", "sweep", "--out", str(tmp_path)]) == 1
    assert "is not empty and holds no sweep" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
