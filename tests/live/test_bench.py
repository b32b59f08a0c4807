"""`bench sweep` on real servers of a tiny model."""

import contextlib
import json
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from sgl_eagle.bench.sweep.results import load
from sgl_eagle.bench.sweep.schedule import key_of
from sgl_eagle.bench.sweep.sessions import Session, with_arrivals
from support.reference import Reference
from support.servers import COMMAND, DRAFTER_ALONE, environment, serve, sgl_eagle, survivors

KEY = "a-key-to-keep-out"
COMMIT = "a" * 40


def sweep(*flags, status=0):
    result = sgl_eagle("bench", "sweep", *flags, "--json")
    assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
    return json.loads(result.stdout) if result.stdout else result.stderr


@contextlib.contextmanager
def under_way(out, *flags, cells):
    """A sweep that has saved this many cells."""
    command = [COMMAND, "bench", "sweep", "--out", *map(str, (out, *flags))]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 600
            while not (out / "results.json").exists() or len(load(out).cells) < cells:
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


def assert_resumed(before, after):
    assert all(cell in after.cells + after.set_aside for cell in before.cells)
    assert len(set(map(key_of, after.cells))) == len(after.cells) == after.planned_cells


def test_one_command_starts_measures_and_stops_every_arm(tmp_path, tiny_llama):
    flags = [tiny_llama[0], "--drafter", tiny_llama[1], "--arms=off,on", "--api-key", KEY]
    flags += ["--concurrency=1,4", "--repeats=2", "--max-tokens=16", "--side-by-side=2"]
    flags += ["--temperature=0,1.5"]
    with under_way(tmp_path, *flags, cells=1) as process:
        started = psutil.Process(process.pid).children(recursive=True)
        assert not any(KEY in " ".join(each.cmdline()) for each in started)
        assert process.wait() == 0, process.stderr.read()
    assert len(started) >= 4 and not survivors(started)

    results = load(tmp_path)
    report = sweep("--out", tmp_path, *flags)
    assert load(tmp_path) == results, "a finished sweep measures nothing again"
    assert [(row["arm"], row["failed"]) for row in report["rows"]] == [("off", 0), ("on", 0)] * 4
    for row in report["rows"][1::2]:
        assert row["equal_outputs"] == row["requests"] == 2 * row["concurrency"]
        assert row["ratio"]["low"] <= row["ratio"]["value"] <= row["ratio"]["high"]
        assert row["accept_length"]["value"] > 1 and row["mean_depth"] == 3
        assert row["acceptance_by_position"] == sorted(row["acceptance_by_position"])[::-1]
    outputs = [[c.outputs for c in results.cells if c.temperature == t] for t in (0, 1.5)]
    assert outputs[0] != outputs[1]
    assert [start.arm for start in results.starts] == ["off", "on"]
    assert all(s.memory_at_end.rss_gb >= s.memory_at_end.pss_gb > 0.2 for s in results.starts)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"report.html", "summary.csv", "throughput.png"} < {path.name for path in files}
    assert not any(KEY.encode() in path.read_bytes() for path in files)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("server")
    model = shutil.copytree(tiny_llama[0], folder / "snapshots" / COMMIT)  # As in the hub's cache.
    with serve(
        folder,
        *(model, "--drafter", tiny_llama[1], *DRAFTER_ALONE, "--enable-metrics"),
    ) as live:
        yield live


def test_counts_are_the_servers_own(tmp_path, server, tiny_llama):
    (tmp_path / "prompts.txt").write_text("Why?\n")
    accepted = server.metric("sgl_eagle:accepted_drafts_total")
    flags = ["--url", server.url, "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "out"]
    sweep(*flags, "--concurrency=1", "--repeats=2", "--max-tokens=40", "--warmup-tokens=1")
    accepted = server.metric("sgl_eagle:accepted_drafts_total") - accepted
    cells = load(tmp_path / "out").cells
    assert sum(sum(cell.drafts.accepted_by_position) for cell in cells) == accepted > 0

    ids = Reference(tiny_llama[0]).tokenizer.encode("<|user|>Why?<|end|><|assistant|>")
    rounds = server.generate(ids, 40)["meta_info"]["spec_verify_ct"]
    assert rounds < 39, "some chunk held several tokens"
    for cell in cells:
        assert (cell.tokens, cell.prompt_tokens, cell.drafts.rounds) == ([40], len(ids), rounds)
        assert 0 < cell.first_token_ms[0] < cell.last_token_ms[0] <= 1000 * cell.seconds + 0.2


def test_failed_requests_are_counted_and_context_is_sized_in_tokens(tmp_path, server):
    (tmp_path / "prompts.txt").write_text("\n".join(["Why?", "How?", "Who?", "too long " * 200]))
    flags = ["--url", f"off={server.url}", "--url", f"again={server.url}/v1", "--max-tokens=4"]
    flags += ["--prompts", tmp_path / "prompts.txt", "--concurrency=2", "--repeats=2"]
    report = sweep(*flags, "--context=0,300", "--out", tmp_path / "out", status=1)
    assert [(row["failed"], row["requests"]) for row in report["rows"]] == [(1, 4)] * 4
    assert report["rows"][1]["verdict"] == "failed requests"
    assert "off: 2 requests failed" in report["warnings"][0]
    assert 300 < report["rows"][2]["prompt_tokens"] < 360
    refusal = sweep(*flags, "--context=2000", "--out", tmp_path / "long", status=1)
    assert "every warm-up request to off failed with --context 2000" in refusal


def write_log(path, results):
    """A conversation for each size of tool result, with three turns."""
    call = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    tools = [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}]
    with path.open("w") as file:
        for number, size in enumerate(results):
            messages = [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"{number}: what is in this folder, and why?"},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": "x" * size},
                {"role": "assistant", "content": "Files."},
                {"role": "user", "content": "Thanks."},
                {"role": "assistant", "content": "Welcome."},
            ]
            print(json.dumps({"messages": messages, "tools": tools}), file=file)
    return path


def test_a_replay_keeps_the_cache_warm_within_a_conversation_and_no_further(tmp_path, server):
    flags = ["--url", f"off={server.url}", "--url", f"again={server.url}", "--max-tokens=8"]
    flags += ["--replay", write_log(tmp_path / "log.jsonl", [300, 2000])]
    report = sweep(*flags, "--concurrency=4", "--repeats=2", "--out", tmp_path / "out")
    assert "number 2 ends after turn 1" in report["warnings"][0]
    assert "ignores tools and tool calls" in report["warnings"][1]
    system = len("<|system|>Be brief.") + 3  # The end of the message, the role and a mark's "#".
    for cell in load(tmp_path / "out").cells:
        assert len(cell.tokens) == 2 * 3 + 2 * 1
        earlier = 10**6
        for length, cached in zip(cell.prompt_lengths, cell.cached_tokens, strict=True):
            is_first = length < 100
            assert (cached or 0) <= system if is_first else earlier - 2 <= cached <= earlier + 8
            earlier = length
    off, again = report["rows"]
    assert again["equal_outputs"] == again["requests"] == 16
    assert 0.4 < off["prefix_hit_rate"] == pytest.approx(again["prefix_hit_rate"], abs=0.05)
    assert [(each["least"], each["requests"]) for each in off["by_context"]] == [(0, 8), (256, 8)]
    rounds = sum(7 * each["requests"] / each["accept_length"] for each in off["by_context"])
    assert 7 * 16 / rounds == pytest.approx(off["accept_length"]["value"])


@pytest.mark.full
def test_an_open_loop_keeps_to_its_arrivals(tmp_path, server):
    flags = ["--url", f"off={server.url}", "--url", f"again={server.url}", "--max-tokens=4"]
    flags += ["--request-rate=20,5000", "--concurrency=2", "--requests-per-user=2", "--repeats=2"]
    report = sweep(*flags, "--out", tmp_path)
    for cell in load(tmp_path).cells:
        timed = with_arrivals([Session([{}])] * 4, cell.request_rate, f"0 {cell.repeat}")
        ends = [s.arrivals[0] + ms / 1000 for s, ms in zip(timed, cell.last_token_ms, strict=True)]
        assert max(ends) - 0.001 <= cell.seconds
        assert cell.queued == 2 or cell.request_rate == 20
    assert [row["request_rate"] for row in report["rows"]] == [20, 20, 5000, 5000]
    assert all(row["equal_outputs"] == 8 and row["ratio"]["low"] for row in report["rows"][1::2])


def test_the_same_command_resumes_after_a_kill_and_no_other_does(tmp_path, server):
    flags = ["--url", f"a={server.url}", "--url", f"b={server.url}", "--concurrency=2"]
    flags += ["--repeats=8", "--max-tokens=8"]
    with under_way(tmp_path, *flags, cells=3) as process:
        process.send_signal(signal.SIGSTOP)
        assert "another run is writing" in sweep("--out", tmp_path, *flags, status=1)
    killed = load(tmp_path)
    assert "seed = 0, not 1" in sweep("--out", tmp_path, *flags, "--seed=1", status=1)
    assert load(tmp_path) == killed

    earlier = killed.model_copy(deep=True)
    earlier.servers["a"]["model_commit"] = "b" * 40
    earlier.save(tmp_path)
    assert f'not "{COMMIT}"' in sweep("--out", tmp_path, *flags, status=1)
    del earlier.servers["a"]["model_commit"]  # As in a file from before commits were recorded.
    earlier.machine.commits = None
    earlier.save(tmp_path)
    sweep("--out", tmp_path, *flags)
    assert_resumed(killed, load(tmp_path))


@pytest.mark.full
def test_arms_in_turn_outlive_a_crash_and_a_kill_and_leave_no_server(tmp_path, tiny_llama):
    flags = [tiny_llama[0], "--drafter", tiny_llama[1], "--arms=stock", "--side-by-side=1"]
    flags += ["--concurrency=50", "--repeats=6", "--max-tokens=32"]
    with under_way(tmp_path, *flags, cells=1) as process:
        started = psutil.Process(process.pid).children(recursive=True)
        next(each for each in started if "schedul" in " ".join(each.cmdline())).kill()
        complaint = process.stderr.read()
        assert (process.wait(), "Traceback" in complaint) == (1, False), complaint
    assert "the server of off failed" in complaint and not survivors(started)
    crashed = load(tmp_path)
    with under_way(tmp_path, *flags, cells=4) as process:
        started = psutil.Process(process.pid).children(recursive=True)
    assert started and not survivors(started)

    report = sweep("--out", tmp_path, *flags)
    results = load(tmp_path)
    assert_resumed(crashed, results)
    assert "ran in turn" in report["method"]
    assert report["rows"][1]["equal_outputs"] == 300
    assert [facts["request_limit"] for facts in results.servers.values()] == [50, 50]


@pytest.mark.full
def test_a_mistyped_flag_is_named_and_does_not_fix_the_folders_settings(tmp_path, tiny_llama):
    flags = [tiny_llama[0], "--arms=off", "--out", tmp_path]
    assert "Did you mean --page-size?" in sweep(*flags, "--pagesize=4", status=2)
    assert "unknown flag --repeets" in sweep(*flags, "--repeets=4", status=2)
