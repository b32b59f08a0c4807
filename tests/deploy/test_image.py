"""The image's files, and its steps run outside Docker."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import yaml

from sgl_eagle.cli.serve import DRAIN_SECONDS
from sgl_eagle.launch.health import health_seconds
from sgl_eagle.launch.options import Options
from sgl_eagle.patching import releases
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree
from support.servers import environment, launch, survivors

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
SERVICE = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["sgl-eagle"]
VERSION = releases.DEFAULT_VERSION
EDITABLE = f"""
[project]
name = "sglang"
version = "{VERSION}"
[tool.setuptools.packages.find]
exclude = ["test*"]
[tool.setuptools.package-dir]
sglang = "sglang"
"""


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)


def variables():
    return dict(word.split("=") for line in instruction("ENV") for word in shlex.split(line))


def test_the_files_agree_with_the_code():
    assert instruction("ARG")[0] == f"SGLANG_IMAGE=lmsysorg/sglang:v{VERSION}"
    assert instruction("EXPOSE") == [str(Options.port)]
    assert SERVICE["ports"] == [f"${{BIND:-127.0.0.1}}:${{PORT:-30000}}:{Options.port}"]
    assert int(SERVICE["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS


def test_the_health_check_outwaits_the_server_and_docker_outwaits_the_check(monkeypatch):
    patience = variables()["SGLANG_HEALTH_CHECK_TIMEOUT"]
    monkeypatch.setenv("SGLANG_HEALTH_CHECK_TIMEOUT", patience)
    limit = re.search(r"--timeout=(\d+)s", instruction("HEALTHCHECK")[0])[1]
    assert int(patience) < health_seconds() < int(limit)


def test_compose_passes_the_keys_in_the_environment_alone():
    assert "key" not in SERVICE["command"].lower()
    keys = {"SGL_EAGLE_API_KEY", "SGL_EAGLE_ADMIN_API_KEY"}
    assert keys | {"HF_HUB_OFFLINE", "NCCL_P2P_LEVEL"} <= set(SERVICE["environment"])


def test_the_image_gives_its_user_each_volume_that_compose_leaves_writable():
    """A new volume takes its owner from the image's folder."""
    writable = [each.rpartition(":")[2] for each in SERVICE["volumes"] if not each.endswith(":ro")]
    owned = re.search(r"install -d -o 10001 -g 0 -m 775 (.*)", DOCKERFILE)[1].split()
    assert "/data" in writable
    assert sorted(writable) == sorted(owned)


def test_a_tree_in_the_read_only_cache_is_used(tmp_path, monkeypatch):
    source = find_source()
    tree = patched_tree(source)
    monkeypatch.setenv("SGL_EAGLE_READONLY_CACHE", str(tree.parents[1]))
    monkeypatch.setenv("SGL_EAGLE_CACHE", str(tmp_path))
    assert patched_tree(source) == tree
    assert not (tmp_path / "trees").exists()


@pytest.fixture
def root():
    """Stands for the image's file system. pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def unprivileged():
    """How a command starts to run as the image's user, and a Python that this user can run."""
    drop = ["setpriv", "--reuid=10001", "--regid=0", "--clear-groups"] * (os.geteuid() == 0)
    probe = f"import os; os.listdir({str(Path(yaml.__file__).parent)!r})"
    for python in (Path(sys.executable).resolve(), f"/usr/bin/python3.{sys.version_info[1]}"):
        # By way of a shell: setpriv itself may still open what the user may not.
        command = [*drop, "sh", "-c", '"$0" -c "$1"', python, probe]
        if subprocess.run(command, capture_output=True).returncode == 0:
            return drop, python
    return pytest.skip("only root can read this Python or its packages")


def base_image(root, python, editable):
    """An environment with SGLang installed and without libcst. The other packages are links."""
    subprocess.run([python, "-m", "venv", "--without-pip", root / "venv"], check=True)
    (root / "links").mkdir()
    absent = ("libcst", "sgl_eagle", "sglang", "__editable__")
    for folder in (Path(entry) for entry in sys.path if entry.endswith("site-packages")):
        for package in folder.iterdir():
            link = root / "links" / package.name
            if not package.name.startswith(absent) and not link.is_symlink():
                link.symlink_to(package)
    (site,) = root.glob("venv/lib/*/site-packages")
    (site / "links.pth").write_text(f"{root / 'links'}\n")
    target = [releases.fetch_wheel(VERSION)[0]]
    if editable:
        with zipfile.ZipFile(target[0]) as wheel:
            names = [name for name in wheel.namelist() if name.startswith("sglang/")]
            wheel.extractall(root / "workspace", names)
        (root / "workspace/pyproject.toml").write_text(EDITABLE)
        target = ["-e", root / "workspace"]
    pip = [root / "venv/bin/python", "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*pip, *target], check=True)


def build(root):
    """The build context as .dockerignore leaves it, then the install. Returns the image's ENV."""
    context, junk = root / "context", shutil.ignore_patterns("__pycache__", "*.egg-info")
    context.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, ignore=junk)
        else:
            shutil.copy(ROOT / name, context)
    late = {name: re.sub("^/", f"{root}/", value) for name, value in variables().items()}
    del late["PATH"]  # The CPU base's.
    early = {"SGL_EAGLE_READONLY_CACHE": late["SGL_EAGLE_READONLY_CACHE"]}
    early |= {"PATH": f"{root}/venv/bin:{os.defpath}", "SGL_EAGLE_SGLANG": ""}
    command = ["sh", context / "deploy/install.sh", context]
    subprocess.run(command, env=environment(early), check=True, cwd=root)
    shutil.rmtree(context)
    del late["PYTHONPYCACHEPREFIX"]  # Compiling torch and transformers anew would take minutes.
    return early | late | {"SGL_EAGLE_CACHE": "", "XDG_CACHE_HOME": f"{root}/cache/.cache"}


@pytest.mark.full
@pytest.mark.parametrize("editable", [False, True], ids=["wheel", "editable"])
def test_the_images_steps(root, tiny_llama, editable):
    drop, python = unprivileged()
    base_image(root, python, editable)
    env = build(root)
    assert list(root.glob("venv/lib/*/site-packages/libcst"))
    target, drafter = (shutil.copytree(each, root / "models" / each.name) for each in tiny_llama)
    subprocess.run(["chmod", "-R", "a+rX", root / "models"], check=True)
    subprocess.run(["chmod", "-R", "a-w", root / "opt", root / "venv"], check=True)
    (root / "cache").mkdir()
    (root / "cache").chmod(0o775)

    def run(*command):
        options = {"env": environment(env), "cwd": root / "cache", "text": True}
        return subprocess.run([*drop, *map(str, command)], capture_output=True, **options)

    entry = json.loads(instruction("ENTRYPOINT")[0])
    report = json.loads(run(*entry, "doctor", "--json").stdout)
    found = {row["topic"]: row["found"] for row in report["findings"]}
    assert f"installed in {root / ('workspace' if editable else 'venv')}" in found["SGLang"]
    assert f"applied in {root}/opt/sgl-eagle/trees/" in found["patches"]
    if not editable:  # The official image's install is the editable one.
        return

    health = json.loads(instruction("HEALTHCHECK")[0].partition("CMD")[2])
    command = [*drop, *entry, "serve", target, "--drafter", drafter]
    with launch(
        root / "cache", command, env | {"SGL_EAGLE_API_KEY": "k"}, ready="patched"
    ) as server:
        assert run(*health, server.process.pid).returncode == 1
        server.wait_for("sgl-eagle is ready")
        assert run(*health, server.process.pid).stdout == f"{server.url}/health: 200\n"
        assert server.post("/generate").status_code == 401
        server.http.headers["Authorization"] = "Bearer k"
        assert server.generate([5, 6], 8, ignore_eos=True)["meta_info"]["spec_verify_ct"] > 0
        assert server.metric("sgl_eagle:rounds_total") > 0
        processes = server.processes()
        assert all(process.uids().effective != 0 for process in processes)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert survivors(processes) == []
        assert "Traceback" not in server.log
    assert not (root / "cache/.cache/sgl-eagle/trees").exists()
