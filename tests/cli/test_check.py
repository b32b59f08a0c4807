"""`sgl-eagle check` on wrong usage, and on addresses where no working server is."""

import json

import pytest

from sgl_eagle.cli.main import main
from support.sockets import answering, http, refusing


def health(capsys, url, *flags):
    assert main(["check", url, "--json", *flags]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] is False
    assert report["checks"]["health"]["status"] == "fail"
    return report["checks"]["health"]


def test_an_unreachable_server_fails_with_a_fix(capsys):
    with refusing() as url:
        assert main(["check", url]) == 1
    verdict, fix, summary = capsys.readouterr().out.splitlines()
    assert verdict.startswith("FAIL  health") and "Cannot connect" in verdict
    assert "Fix: Check the address" in fix
    assert summary == f"{url} failed: health"


def test_a_hanging_server_runs_into_the_time_limit(capsys):
    with answering() as url:
        verdict = health(capsys, url, "--timeout", "0.5")
    assert verdict["detail"] == f"{url}/v1/models gave no answer in 0.1 s"
    assert "--timeout" in verdict["fix"]


def test_a_server_that_lists_a_model_and_then_hangs_runs_into_it_too(capsys):
    with answering(http('{"data": [{"id": "m"}]}'), once=True) as url:
        verdict = health(capsys, url, "--timeout", "4")
    assert verdict["detail"].startswith(f"{url}/v1/chat/completions gave no token in")


@pytest.mark.parametrize(
    ("data", "detail", "fix"),
    [
        (http("<html>Sign in</html>"), "other than JSON", "OpenAI-compatible"),
        (http('{"hello": 1}'), "did not answer as the OpenAI API does", "OpenAI-compatible"),
        (http("null"), "did not answer as the OpenAI API does", "OpenAI-compatible"),
        (http('{"data": []}'), "lists no model", "log"),
        (http("", "404 Not Found"), "/v1/models answered 404", "OpenAI-compatible"),
        (http("", "401 Unauthorized"), "answered 401", "--api-key"),
        (http("<h1>Loading</h1>", "503 Unavailable"), "answered 503", "once it is ready"),
    ],
)
def test_a_wrong_answer_is_named(capsys, data, detail, fix):
    with answering(data) as url:
        verdict = health(capsys, url)
    assert detail in verdict["detail"]
    assert fix in verdict["fix"]


def test_a_named_model_needs_no_list_of_models(capsys):
    with answering(http("", "404 Not Found")) as url:
        assert "/v1/chat/completions answered 404" in health(capsys, url, "--model", "m")["detail"]


@pytest.mark.parametrize(("flags", "key"), [([], "from-env"), (["--api-key", "flag"], "flag")])
def test_the_key_is_sent(capsys, monkeypatch, flags, key):
    monkeypatch.setenv("SGL_EAGLE_API_KEY", "from-env")
    heard = []
    with answering(http("", "401 Unauthorized"), heard) as url:
        health(capsys, url, *flags)
    assert f"Authorization: Bearer {key}\r\n" in heard[0]


@pytest.mark.parametrize(
    "flags",
    [
        ["--timeout", "0"],
        ["--timeout", "nan"],
        ["--max-tokens", "-1"],
        ["--prompt", " "],
        ["--chat-template-kwargs", "thinking=true"],
        ["--chat-template-kwargs", "[]"],
    ],
)
def test_wrong_usage_names_the_flag(capsys, flags):
    with refusing() as url:
        assert main(["check", url, *flags]) == 2
    assert f"error: {flags[0]} must" in capsys.readouterr().err
