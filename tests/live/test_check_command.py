"""`check` on a reasoning model with no tool parser and a useless drafter, and through proxies."""

import asyncio
import contextlib
import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from sgl_eagle.check import ProbeSettings, check_server
from sgl_eagle.cli.main import main
from support.gateway import gateway
from support.servers import serve

FIELDS = {"tools", "tool_choice", "response_format"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, thinking_model):
    folder = tmp_path_factory.mktemp("server")
    useless = shutil.copytree(thinking_model[1], folder / "useless")
    tensors = load_file(useless / "model.safetensors")
    tensors["lm_head.weight"] *= -1  # It drafts what it finds least likely.
    save_file(tensors, useless / "model.safetensors")
    # The model has never seen JSON, and would write white space for ever.
    flags = ["--tool-call-parser=none", "--constrained-json-disable-any-whitespace"]
    with serve(folder, thinking_model[0], "--drafter", useless, *flags) as live:
        yield live


@pytest.fixture
def check(capsys):
    def run(url, *flags, status=0):
        assert main(["check", url, "--json", "--timeout=500", *flags]) == status
        return json.loads(capsys.readouterr().out)["checks"]

    return run


def test_a_useless_drafter_is_named_when_fresh_and_long_after(server, check):
    for _ in range(2):
        verdict = check(server.url)["speculation"]
        assert verdict["status"] == "warn" and verdict["detail"].startswith("0 of the drafter's")
        server.generate([5, 6, 7], 200, ignore_eos=True)


def test_a_schema_binds_the_answer_after_the_thinking(server, check):
    verdict = check(server.url)["schema"]
    assert verdict["status"] == "ok" and verdict["detail"].endswith("streamed and whole")


def test_a_forced_call_needs_no_tool_parser(server, check):
    # Left to think, this model writes its own kind of call before the think block ends.
    verdict = check(server.url, '--chat-template-kwargs={"thinking": false}')["tools"]
    assert verdict["status"] == "ok", verdict
    assert verdict["detail"].endswith("streamed and whole")


def test_raw_json_in_place_of_a_call_warns(server, check):
    def as_schema(body):
        if tools := body.pop("tools", None):
            del body["tool_choice"]
            schema = {"name": "call", "schema": tools[0]["function"]["parameters"]}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}

    with gateway(server.url, as_schema) as url:
        verdict = check(url)["tools"]
    assert verdict["status"] == "warn" and "--tool-call-parser" in verdict["fix"]
    assert verdict["detail"].startswith("streamed and whole, a forced call came as raw JSON")


def test_a_proxy_that_drops_the_fields_is_found_out(server, check):
    def drop(body):
        for name in FIELDS:
            body.pop(name, None)

    with gateway(server.url, drop) as url:
        checks = check(url)
    assert (checks["tools"]["status"], checks["schema"]["status"]) == ("warn", "warn")
    assert "`tool_choice` was ignored" in checks["tools"]["detail"]
    assert "breaks its JSON schema: 'The answer" in checks["schema"]["detail"]


@pytest.mark.parametrize("status", [400, 500])
def test_an_error_on_the_features_alone_does_not_fail_the_check(server, check, status):
    with gateway(server.url, lambda body: FIELDS & body.keys() and status) as url:
        checks = check(url)
    for name in ("tools", "schema"):
        assert checks[name]["status"] == "warn" and f"answered {status}" in checks[name]["detail"]


def test_a_server_that_goes_down_over_a_feature_fails(server, check):
    with contextlib.ExitStack() as link:

        def go_down(body):
            if FIELDS & body.keys():
                link.close()
                return 502

        with gateway(link.enter_context(gateway(server.url)), go_down) as url:
            verdict = check(url, status=1)["health"]
    assert verdict["status"] == "fail" and "/health failed" in verdict["detail"]


def test_replies_that_are_cut_off_do_not_fail_the_check(server, check):
    def shorten(body):
        if FIELDS & body.keys():
            body["max_tokens"] = 4

    with gateway(server.url, shorten) as url:
        checks = check(url)
    assert (checks["tools"]["status"], checks["schema"]["status"]) == ("skip", "skip")


def test_the_check_of_drafter_generate_tries_neither_feature(server):
    bodies = []
    with gateway(server.url, bodies.append) as url:
        report = asyncio.run(check_server(url, ProbeSettings()))
    assert bodies and not any(FIELDS & body.keys() for body in bodies)
    assert not report.failed and not {"tools", "schema"} & report.checks.keys()
