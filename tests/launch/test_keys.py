"""Where the keys come from, and that they stay out of arguments and of what is printed."""

import json
import random
import string
import subprocess

import pytest

from sgl_eagle.cli import dry_run
from sgl_eagle.cli.main import main
from sgl_eagle.common.errors import UsageError
from sgl_eagle.common.keys import ADMIN_API_KEY, API_KEY, KEY_FLAGS
from sgl_eagle.common.masking import holds_secret
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.preflight import free_port
from sgl_eagle.launch.prepare import prepare
from sgl_eagle.runtime.auth import authorization, with_environment_keys


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    for variable in KEY_FLAGS:
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def printed(tiny_llama, monkeypatch, capsys):
    """The output of a dry run, less the seconds in which SGLang tries the flags."""
    monkeypatch.setattr(dry_run, "try_flags", lambda *_: None)

    def run(*flags):
        assert main(["serve", str(tiny_llama[0]), "--device=cpu", "--dry-run", *flags]) == 0
        output = capsys.readouterr()
        assert "s3cret" not in output.out + output.err
        return output.out

    return run


def test_a_flag_wins_over_the_variable_and_that_over_the_file(tmp_path, monkeypatch):
    rng, config = random.Random(0), tmp_path / "c.yaml"
    letters = string.ascii_letters + string.digits + string.punctuation + " "

    def maybe_key():
        return rng.choice([None, "", f"s3cret{''.join(rng.choices(letters, k=6))}."])

    for _ in range(200):
        words, stored, expected = ["--tp-size", "2", "--config", str(config)], {}, {}
        for variable, flag in KEY_FLAGS.items():
            given, exported, written = maybe_key(), maybe_key(), maybe_key()
            if given is not None:
                name = flag[: rng.randint(5, len(flag))]
                place = rng.choice([0, len(words)])
                words[place:place] = rng.choice([[name, given], [f"{name}={given}"]])
            monkeypatch.delenv(variable, raising=False)
            if exported is not None:
                monkeypatch.setenv(variable, exported)
            if written is not None:
                stored[flag[2:]] = written
            if key := given or exported or written:
                expected[variable] = key
        config.write_text(json.dumps(stored))
        options = parse_options(words)
        assert options.key_variables == expected
        assert options.rest == ("--tp-size", "2", "--config", str(config))
        assert "s3cret" not in repr(options)


def test_the_server_gets_its_keys_in_its_environment_alone(tiny_llama, monkeypatch):
    monkeypatch.setenv(API_KEY, "overridden")
    monkeypatch.setenv(ADMIN_API_KEY, "s3cret-admin")
    flags = [str(tiny_llama[0]), "--device=cpu", f"--port={free_port()}", "--api-key", "s3cret"]
    _, server = prepare(parse_options(flags))
    assert [server._environment[name] for name in KEY_FLAGS] == ["s3cret", "s3cret-admin"]
    assert "s3cret" not in " ".join(server._arguments)


@pytest.mark.parametrize("key", ["s3cret\n", " s3cret", "s3cret ", "s3crét", "s3\tcret"])
@pytest.mark.parametrize("variable", KEY_FLAGS)
def test_a_key_that_no_header_can_carry_is_refused_unseen(monkeypatch, variable, key):
    with pytest.raises(UsageError, match=f"^{KEY_FLAGS[variable]} holds") as by_flag:
        parse_options([KEY_FLAGS[variable], key])
    monkeypatch.setenv(variable, key)
    with pytest.raises(UsageError, match=f"^{variable} holds") as by_variable:
        parse_options([])
    assert "s3" not in f"{by_flag.value} {by_variable.value}"


def test_the_mask_of_a_report_is_no_key():
    with pytest.raises(UsageError, match="--api-key is HIDDEN"):
        parse_options(["--api-key", "HIDDEN"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [("api-key:", "must be text"), ("api-key: [s3cret]", "text"), ("api-key: @s3cret", "line 1")],
)
def test_a_bad_key_in_a_file_is_refused_unseen(tmp_path, line, cause):
    (tmp_path / "c.yaml").write_text(line)
    with pytest.raises(UsageError, match=cause) as raised:
        parse_options(["--config", str(tmp_path / "c.yaml")])
    assert "s3cret" not in str(raised.value).replace(str(tmp_path), "")


def test_a_dry_runs_script_stops_without_its_keys(printed, monkeypatch):
    monkeypatch.setenv(ADMIN_API_KEY, "s3cret")
    script = printed("--api-key=s3cret")
    assert f"Set {API_KEY} and {ADMIN_API_KEY} where" in script
    run = subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=60)
    assert run.returncode != 0
    assert f"{API_KEY}: set it to the key" in run.stderr
    environment = json.loads(printed("--json"))["environment"]
    assert (environment[ADMIN_API_KEY], API_KEY in environment) == ("HIDDEN", False)


def test_the_variable_quiets_the_warning_of_an_open_server(printed, monkeypatch):
    monkeypatch.setenv(API_KEY, "")
    assert "has no --api-key" in printed("--host=0.0.0.0")
    monkeypatch.setenv(API_KEY, "s3cret")
    assert "has no --api-key" not in printed("--host=0.0.0.0")


@pytest.mark.parametrize(
    ("value", "flags", "count"),
    [("1", [], 1), ("1", ["--enable-metrics"], 1), ("0", [], 0), ("", [], 0)],
)
def test_a_variable_turns_metrics_on(printed, monkeypatch, value, flags, count):
    monkeypatch.setenv("SGL_EAGLE_METRICS", value)
    assert json.loads(printed("--json", *flags))["command"].count("--enable-metrics") == count


def test_another_value_for_metrics_is_a_usage_error(monkeypatch, capsys):
    monkeypatch.setenv("SGL_EAGLE_METRICS", "true")
    assert main(["serve", "--dry-run"]) == 2
    assert "SGL_EAGLE_METRICS must be 1, 0 or empty, not 'true'" in capsys.readouterr().err


def test_sglangs_own_launcher_reads_the_variables_before_its_flags(monkeypatch):
    monkeypatch.setenv(API_KEY, "-k")
    monkeypatch.setenv(ADMIN_API_KEY, "")
    assert with_environment_keys(["--api-key", "flag"]) == ["--api-key=-k", "--api-key", "flag"]


def test_authorization_wins_over_x_api_key():
    assert authorization({"authorization": "Bearer a", "x-api-key": "b"}) == "Bearer a"
    assert authorization({"x-api-key": "b"}) == "Bearer b"


def test_only_a_secret_that_is_set_is_redacted():
    assert holds_secret("admin_api_key", "k") and holds_secret("ssl_keyfile_password", "p")
    assert not holds_secret("api_key", None) and not holds_secret("ssl_keyfile", "file")
