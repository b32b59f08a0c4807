"""Fetching a model with the hub's real client, from a mirror on loopback."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sgl_eagle.common.models import Model, StorageError

HELD, NEWER = "a" * 40, "b" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights" * 1000}


def digest(body):
    return hashlib.sha1(body).hexdigest()


class LaggingMirror(BaseHTTPRequestHandler):
    """Names the hub's newest commit, but holds only the files of the one before."""

    def do_GET(self):
        tree = [
            {"type": "file", "path": name, "size": len(body), "oid": digest(body)}
            for name, body in FILES.items()
        ]
        routes = {
            "/api/models/org/m/revision/main": json.dumps({"id": "org/m", "sha": NEWER}).encode(),
            f"/api/models/org/m/tree/{HELD}": json.dumps(tree).encode(),
        }
        for revision in ("main", HELD):
            routes |= {f"/org/m/resolve/{revision}/{name}": body for name, body in FILES.items()}
        body = routes.get(self.path.partition("?")[0], b"")
        # The repository org/503 answers with that status.
        asked = self.path.split("/")[2]
        self.send_response(int(asked) if asked.isdecimal() else 200 if body else 404)
        self.send_header("X-Repo-Commit", HELD)
        self.send_header("ETag", digest(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def fetch(tmp_path):
    def run(name, setup="", revision=None, folder=tmp_path, **variables):
        mirror = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        code = (
            f"from sgl_eagle.common.models import Model\n{setup}\n"
            f"print(Model({name!r}, 'model', {revision!r}, {str(folder)!r}).fetch())"
        )
        return subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | mirror | variables,
            capture_output=True,
            text=True,
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), LaggingMirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def contents(result):
    assert result.returncode == 0, result.stderr
    return {file.name: file.read_bytes() for file in Path(result.stdout.strip()).iterdir()}


def test_weights_come_from_the_commit_of_the_config(fetch):
    assert contents(fetch("org/m")) == FILES


def test_a_cache_without_a_file_list_works_offline(fetch, tmp_path):
    fetch("org/m")
    shutil.rmtree(tmp_path / "models--org--m" / "trees", ignore_errors=True)
    assert contents(fetch("org/m", HF_HUB_OFFLINE="1")) == FILES


def test_an_unknown_model_is_named(fetch):
    assert "the model org/other is not a folder here" in fetch("org/other").stderr


def message(result):
    return result.stderr.rpartition("sgl_eagle.common.")[2]


@pytest.mark.parametrize("revision", [None, HELD])
def test_a_disk_that_fills_is_named_and_the_next_run_finishes(fetch, tmp_path, revision):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    said = message(fetch("org/m", limit, revision))
    assert f"cannot save the model org/m in {tmp_path}: [Errno 27] File too large" in said
    assert "Free some space" in said and "HF_TOKEN" not in said
    assert contents(fetch("org/m", revision=revision)) == FILES


def test_a_cache_that_cannot_be_written_is_named(fetch, tmp_path):
    (tmp_path / "file").touch()
    said = message(fetch("org/m", folder=tmp_path / "file/cache"))
    assert "Not a directory" in said and "Make it writable" in said


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        RuntimeError("Data processing error: IO Error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_is_known_in_each_clients_words(error):
    found = Model("org/m")._download_error(error)
    assert isinstance(found, StorageError) and str(error) in str(found)


@pytest.mark.parametrize(
    ("name", "variables", "advice"),
    [
        ("org/401", {}, "set HF_TOKEN"),
        ("org/403", {}, "set HF_TOKEN"),
        ("org/404", {}, "holds a config.json"),
        ("org/501", {}, "Check the network"),
        ("org/m", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_token_is_advised_only_where_one_could_help(fetch, name, variables, advice):
    said = message(fetch(name, **variables))
    assert advice in said
    assert ("HF_TOKEN" in said) == ("HF_TOKEN" in advice)
