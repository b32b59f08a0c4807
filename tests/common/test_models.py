"""Fetching a model with the hub's real client, from a mirror on loopback."""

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

HELD, NEWER = "a" * 40, "b" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights"}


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
        self.send_response(200 if body else 404)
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
    def run(name, **variables):
        mirror = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        code = (
            "from sgl_eagle.common.models import Model\n"
            f"print(Model({name!r}, download_dir={str(tmp_path)!r}).fetch())"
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
