"""What `sgl-eagle serve` prints as it starts, how it fails and how it stops."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from sgl_eagle.launch.preflight import free_port
from support.forkserver import COLD
from support.servers import serve, sgl_eagle, survivors

NOTICES = ("server_args={", "CPU device enabled", "Only CUDA")


def refusal(*flags, status):
    """The one error message of a `serve` that must not start."""
    result = sgl_eagle("serve", *flags, *([] if "--port" in flags else ["--port", free_port()]))
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.count("sgl-eagle: error:") == 1
    return result.stderr.partition("sgl-eagle: error: ")[2]


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is in use" in refusal("--port", port, status=1)


def test_a_missing_model_or_drafter(tmp_path, tiny_llama):
    assert f"model folder {tmp_path}/x does not exist" in refusal(tmp_path / "x", status=1)
    assert "has no config.json" in refusal(tmp_path, status=1)
    assert "drafter folder" in refusal(tiny_llama[0], "--drafter", tmp_path / "x", status=1)


def test_a_hub_model_that_cannot_be_had(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "model nobody/nothing is not a folder here" in refusal("nobody/nothing", status=1)


def test_cut_off_weights(tmp_path, tiny_llama):
    model = shutil.copytree(tiny_llama[0], tmp_path / "model")
    os.truncate(model / "model.safetensors", 100_000)
    assert "model.safetensors is damaged" in refusal(model, status=1)


def test_too_little_memory(tmp_path, tiny_llama):
    shutil.copy(tiny_llama[0] / "config.json", tmp_path)
    size = 2 * 10**12  # A sparse file: a trillion parameters that take no disk.
    header = json.dumps({"w": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}})
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + size)
    message = refusal(tmp_path, status=1)
    (tmp_path / "model.safetensors").unlink()
    assert "too little memory" in message
    assert "needs at least 4003.0 GB" in message


def test_a_mistyped_flag(tiny_llama):
    message = refusal(tiny_llama[0], "--tp-sise", 2, status=2)
    assert message == "unknown flag --tp-sise. Did you mean --tp-size?\n"


@pytest.mark.full
def test_the_threshold_with_a_tree_is_refused_by_name(tiny_llama):
    target, drafter = tiny_llama
    flags = ["--speculative-disable-batch-threshold", 4, "--speculative-eagle-topk", 2]
    message = refusal(target, "--drafter", drafter, *flags, status=1)
    assert "--speculative-disable-batch-threshold would have no effect with draft trees" in message


def test_the_built_in_drafter_refuses_another_model(tiny_llama):
    assert "trained for SmolLM2" in refusal(tiny_llama[0], "--drafter", "builtin", status=1)


@pytest.mark.full
def test_a_failure_in_the_scheduler_ends_in_one_message(tiny_llama):
    assert "No prompt fits" in refusal(tiny_llama[0], "--context-length", 4, status=1)


HANGS = """
import sys, time, traceback
if "sgl_eagle.runtime.entry" in sys.orig_argv:
    try:
        raise OSError("no peer answers")
    except OSError:
        traceback.print_exc()
    print("waiting", flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("wait", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_start_that_hangs_shows_its_traceback(tmp_path, tiny_llama, wait):
    """By itself after a few seconds, and at once if the user gives up sooner."""
    (tmp_path / "sitecustomize.py").write_text(HANGS)
    variables, ready = COLD | {"PYTHONPATH": str(tmp_path)}, "may be hanging" if wait else "waiting"
    with serve(tmp_path, tiny_llama[0], env=variables, ready=ready, gpus=0) as server:
        assert "OSError: no peer answers" in server.log or not wait
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130
        assert server.log.count("OSError: no peer answers") == 1


@pytest.mark.full
def test_ctrl_c_leaves_no_process(tmp_path, tiny_llama):
    with serve(tmp_path, tiny_llama[0]) as server:
        processes = server.processes()
        os.killpg(server.process.pid, signal.SIGINT)  # A terminal signals the whole group.
        assert server.process.wait(60) == 130
        assert len(processes) >= 4
        assert survivors(processes) == []
        assert "Traceback" not in server.log


def test_a_server_starts_quietly_needs_its_key_and_ends_cleanly_on_sigterm(tmp_path, tiny_llama):
    flags = [
        tiny_llama[0],
        "--api-key=s3cret",
        "--enable-metrics",
        "--num-continuous-decode-steps=2",
    ]
    with serve(tmp_path, *flags, env=COLD) as server:
        assert "off, for want of a drafter" in server.log
        # The start is quiet: it shows progress and warnings, and none of the routine notices.
        assert "Load weight end" in server.log
        assert "is deprecated and has no effect" in server.log
        assert not any(notice in server.log for notice in NOTICES)
        routes = ("/server_info", "/v1/models", "/generate", "/flush_cache", "/metrics", "/ready")
        statuses = [server.http.get(server.url + route).status_code for route in routes]
        assert statuses == [401, 401, 401, 401, 200, 200]
        health = [sys.executable, "-m", "sgl_eagle.launch.health", str(server.process.pid)]
        assert subprocess.check_output(health, text=True) == f"{server.url}/health: 200\n"

        server.http.headers["Authorization"] = "Bearer s3cret"
        processes = server.processes()
        assert "s3cret" not in " ".join(word for each in processes[1:] for word in each.cmdline())
        steps = server.stream([5, 6], 200, ignore_eos=True)
        next(steps)
        server.process.terminate()
        assert len([*steps][-1]["output_ids"]) == 200
        assert server.process.wait(60) == 0
        assert survivors(processes) == []
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("ending", "moment"),
    [
        (signal.SIGKILL, "server_args={"),
        pytest.param(signal.SIGTERM, "Init parallel begin", marks=pytest.mark.full),
        pytest.param(signal.SIGKILL, "sgl-eagle is ready", marks=pytest.mark.full),
    ],
)
def test_no_process_outlives_the_command(tmp_path, tiny_llama, ending, moment):
    with serve(tmp_path, tiny_llama[0], "--log-level=debug", ready=moment, gpus=0) as server:
        assert all(notice in server.log for notice in NOTICES)
        processes = server.processes()
        server.process.send_signal(ending)
        assert len(processes) >= 2
        assert survivors(processes) == []


def test_a_name_that_the_locale_cannot_encode(tmp_path, tiny_llama):
    config = tmp_path / "config.yaml"
    config.write_text("served-model-name: café\n", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = sgl_eagle("serve", tiny_llama[0], "--config", config, "--dry-run", env=locale)
    assert result.returncode == 1
    assert "Set PYTHONUTF8=1" in result.stderr and "Traceback" not in result.stderr
