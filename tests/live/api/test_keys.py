"""A live server's keys: which routes need which, and that neither shows anywhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest

from sgl_eagle.common.keys import ADMIN_API_KEY, API_KEY
from support.servers import GRAPHS, environment, launch, serve, sgl_eagle

KEY, ADMIN = "s3cret-ordinary", "s3cret-admin"
BOTH = {API_KEY: KEY, ADMIN_API_KEY: ADMIN}
ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/keys.md").read_text()
HELLO = {"model": "m", "max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]}
NO_GRAPHS = "--cuda-graph-backend-decode=disabled"


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def statuses(server, route):
    """With no key, the ordinary key and the admin key. No route takes TRACE, so none runs.

    405 thus means that the key was accepted.
    """
    url = server.url + route
    replies = [server.http.request("TRACE", url, headers=bearer(key)) for key in (None, KEY, ADMIN)]
    return [reply.status_code for reply in replies]


def documented(kind):
    rows = re.findall(rf"^\| {kind}(?:: \w+)? \| (.*) \|$", MANUAL, re.MULTILINE)
    assert rows, kind
    return set(re.findall(r"`(/[^`]*)`", " ".join(rows)))


def assert_shows_no_key(server):
    paths = server.http.get(f"{server.url}/openapi.json", headers=bearer(KEY)).json()["paths"]
    readable = [path for path, methods in paths.items() if {*methods} == {"get"}]
    assert {"/server_info", "/get_server_info", "/model_info"} < {*readable}
    for route in ("/metrics", *(each for each in readable if not each.startswith("/health"))):
        assert "s3cret" not in server.http.get(server.url + route, headers=bearer(KEY)).text, route
    commands = [" ".join(process.cmdline()) for process in server.processes()]
    assert any("scheduler" in command for command in commands)
    assert "s3cret" not in " ".join(commands) + server.log


def ask_as_anthropic(server, key):
    client = anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)
    assert client.messages.count_tokens(model="m", messages=HELLO["messages"]).input_tokens > 2
    assert [*client.messages.create(**HELLO, stream=True)][-1].type == "message_stop"
    return client.messages.create(**HELLO)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    flags = [tiny_llama[0], NO_GRAPHS, "--log-level=debug", "--log-requests"]
    variables = BOTH | {"SGL_EAGLE_METRICS": "1"}
    with serve(tmp_path_factory.mktemp("keys"), *flags, env=variables) as live:
        yield live


def test_every_route_needs_the_key_that_the_manual_names(server):
    paths = server.http.get(f"{server.url}/openapi.json", headers=bearer(KEY)).json()["paths"]
    found = {path: tuple(statuses(server, re.sub(r"\{.*\}", "x", path))) for path in paths}
    open_routes = {path for path, each in found.items() if each == (405, 405, 405)}
    admin_routes = {path for path, each in found.items() if each == (401, 401, 405)}
    assert open_routes | {"/metrics"} == documented("Open")  # The schema leaves that one out.
    assert admin_routes == documented("Control") | documented("Admin")
    assert {found[path] for path in found.keys() - open_routes - admin_routes} == {(401, 405, 401)}
    assert server.post("/flush_cache?timeout=60", headers=bearer(ADMIN)).status_code == 200


def test_both_sdks_send_the_key_in_their_own_way(server):
    assert ask_as_anthropic(server, KEY).usage.output_tokens > 0
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    assert client.chat.completions.create(**HELLO).usage.completion_tokens > 0
    for wrong in (ADMIN, KEY[:-1]):
        with pytest.raises(anthropic.AuthenticationError):
            ask_as_anthropic(server, wrong)


@pytest.mark.parametrize(
    "headers", [{"x-api-key": ""}, {"x-api-key": "é"}, {"Authorization": "Bearer é"}]
)
def test_a_malformed_key_is_a_wrong_one(server, headers):
    assert server.post("/v1/messages", HELLO, headers=headers).status_code == 401


def test_x_api_key_gives_no_more_than_a_bearer_token(server):
    assert server.post("/flush_cache", headers={"x-api-key": KEY}).status_code == 401


def test_the_printed_curl_line_takes_the_key_from_the_variable(server):
    (line,) = re.findall(r"^  curl (.*)$", server.log, re.MULTILINE)
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], env=environment(BOTH))
    assert f"Authorization: Bearer {KEY}" in words.decode().splitlines()
    assert shlex.split(line)[0] == f"{server.url}/v1/chat/completions"


def test_a_sweep_of_a_running_server_uses_the_variable(server, tmp_path):
    command = ["bench", "sweep", "--url", server.url, "--out", tmp_path, "--concurrency=1"]
    command += ["--repeats=2", "--max-tokens=4"]
    assert "answered 401" in sgl_eagle(*command, env={API_KEY: ""}).stderr
    result = sgl_eagle(*command, env=BOTH)
    assert result.returncode == 0, result.stderr
    assert "s3cret" not in result.stdout + result.stderr
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.glob("*.*"))


def test_no_key_shows_in_a_route_a_command_line_or_the_log(server):
    assert "server_args=" in server.log
    assert "sglang:" in server.http.get(f"{server.url}/metrics").text
    assert_shows_no_key(server)


@pytest.mark.full
@pytest.mark.parametrize(
    ("variables", "ordinary", "control", "admin"),
    [
        ({API_KEY: "", ADMIN_API_KEY: ""}, [405, 405, 405], [405, 405, 405], [403, 403, 403]),
        ({API_KEY: KEY}, [401, 405, 401], [401, 405, 401], [403, 403, 403]),
        ({ADMIN_API_KEY: ADMIN}, [405, 405, 405], [401, 401, 405], [401, 401, 405]),
    ],
    ids=["neither", "ordinary", "admin"],
)
def test_fewer_than_both_keys(tmp_path, tiny_llama, variables, ordinary, control, admin):
    with serve(tmp_path, tiny_llama[0], NO_GRAPHS, env=variables) as server:
        assert statuses(server, "/generate") == ordinary
        for kind, expected in (("Control", control), ("Admin", admin)):
            for route in documented(kind):
                assert statuses(server, route) == expected, route


@pytest.mark.full
def test_a_dry_runs_script_starts_a_guarded_server(tmp_path, tiny_llama):
    (tmp_path / "c.yaml").write_text(f"api-key: overridden\nadmin-api-key: {ADMIN}\n")
    flags = [tiny_llama[0], NO_GRAPHS, "--config", tmp_path / "c.yaml", "--api-key", KEY]
    script = sgl_eagle("serve", *flags, "--dry-run").stdout
    command = ["sh", "-c", f'{script.rstrip()} "$@"', "sh"]
    with launch(tmp_path, command, env=BOTH, ready="ready to roll") as server:
        assert statuses(server, "/generate") == [401, 405, 401]
        assert statuses(server, "/flush_cache") == [401, 401, 405]
        assert_shows_no_key(server)


@pytest.mark.full
def test_the_drafter_commands_reach_their_guarded_servers(tmp_path, tiny_llama):
    (tmp_path / "prompts.txt").write_text("\n".join(f"Why {n}?" for n in range(24)))
    flags = ["--prompts", tmp_path / "prompts.txt", "--max-tokens=16", "--max-steps=2", NO_GRAPHS]
    flags += ["--out", tmp_path / "out", "--api-key", f"{KEY}-by-flag"]
    result = sgl_eagle("drafter", "make", tiny_llama[0], *flags, env=BOTH)
    assert result.returncode == 0, result.stderr
    assert "s3cret" not in result.stdout + result.stderr
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.rglob("*.json*"))


@pytest.mark.full
def test_the_soak_and_the_gpu_bundle_reach_their_guarded_servers(tiny_llama, monkeypatch):
    flags = [tiny_llama[0], "--drafter", tiny_llama[1], *map(str, GRAPHS)]
    soak = [sys.executable, ROOT / "benchmarks/scripts/soak.py", *flags, "--requests=40"]
    run = subprocess.run(
        [*soak, "--log-level-http=info"], env=environment(BOTH), capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr[-6000:]
    assert '/abort_request HTTP/1.1" 200' in run.stderr and '" 401 ' not in run.stderr

    for variable, key in BOTH.items():
        monkeypatch.setenv(variable, key)
    with runpy.run_path(ROOT / "gpu/server.py")["serving"](guarded=flags) as (bundled,):
        bundled.wait_until_ready()
        assert len(bundled.generate([[5, 6]], [{"max_new_tokens": 4}])[0]["output_ids"]) == 4


@pytest.mark.full
def test_the_older_sglang_keeps_its_keys_too(tmp_path, tiny_llama, older_sglang):
    flags, command = [tiny_llama[0], "--log-level=debug"], older_sglang.command
    with serve(tmp_path, *flags, command=command, env=BOTH, gpus=0) as server:
        assert server.post("/generate").status_code == 401
        assert server.post("/flush_cache", headers=bearer(KEY)).status_code == 401
        assert ask_as_anthropic(server, KEY).usage.output_tokens > 0
        assert_shows_no_key(server)
