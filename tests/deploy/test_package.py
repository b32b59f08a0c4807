"""The distribution: its dependencies, and what a plain pip install gives."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree
from support import older
from support.servers import ALL_CORES, accepted, environment, launch

ROOT = Path(__file__).parents[2]
# SGLang's requirements that serving text on a CPU does without. The [cuda] extra brings them all.
LEFT_OUT = (
    *("cuda-", "flashinfer", "humming-kernels", "nvidia-cutlass", "nvidia-mathdx", "nvshmem4py"),
    *("quack-kernels", "sgl-", "sglang-kernel", "tilelang", "tml-renderers", "torch-memory-saver"),
    *("av", "decord2", "timm", "torchaudio", "torchcodec"),
    *("build", "datasets", "modelscope", "py-spy"),
)


def by_name(lines):
    requirements = [Requirement(line) for line in lines if "extra ==" not in line]
    return {canonicalize_name(requirement.name): requirement for requirement in requirements}


def test_the_dependencies_are_sglangs_and_never_move_its_pins():
    (metadata,) = patched_tree(find_source()).glob("sglang-*.dist-info")
    theirs = by_name(PathDistribution(metadata).requires)
    ours = by_name(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert {name for name in theirs if not name.startswith(LEFT_OUT)} == set(theirs) & set(ours)
    for name in set(theirs) & set(ours):
        pins = [each.version for each in theirs[name].specifier if each.operator == "=="]
        if pins:
            assert pins[0] in ours[name].specifier, name
        elif name == "pillow":  # 1.0.1's bound would replace the one that 0.5.23 installs.
            assert not ours[name].specifier
        else:
            assert ours[name].specifier == theirs[name].specifier, name


@pytest.mark.full
def test_an_installed_older_sglang_is_left_as_it_is_and_patched(older_sglang):
    assert f"sglang=={older.VERSION}" in older_sglang.before
    assert any(each.startswith("flashinfer") for each in older_sglang.before)
    assert older_sglang.before <= older_sglang.after
    command = [older_sglang.command, "patch", "check", "--json"]
    report = json.loads(subprocess.check_output(command, env=environment({"SGL_EAGLE_SGLANG": ""})))
    assert (report["version"], report["supported"], report["ok"]) == (older.VERSION, True, True)
    assert report["origin"].startswith("installed in")


@pytest.fixture(scope="module")
def wheel(checkout):
    """Built by way of the source distribution, so that both are tested."""
    out = checkout.with_name("dist")
    subprocess.run([sys.executable, "-m", "build", "-o", out, checkout], check=True)
    return next(out.glob("*.whl"))


def test_the_wheel_holds_every_file_and_shadows_no_package(checkout, wheel):
    folders = {"src/sgl_eagle": "", "patches": "patches/", "kernels": "kernels/"}
    expected = {
        f"sgl_eagle/{prefix}{file.relative_to(checkout / folder)}"
        for folder, prefix in folders.items()
        for file in (checkout / folder).rglob("*")
        if file.is_file()
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "-info/" not in name} == expected


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install_serves_with_no_further_step(tmp_path, request, source):
    """A new environment and an empty cache, with no compiler on the path."""
    spec = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    try:
        subprocess.run([venv / "bin/pip", "install", "--quiet", spec], check=True)
        bare = {"SGL_EAGLE_CACHE": str(tmp_path / "cache"), "PATH": str(venv / "bin")}
        with launch(tmp_path, [venv / "bin/sgl-eagle", "serve"], env=bare | ALL_CORES) as server:
            body = {"text": "1, 2, 3, 4,", "sampling_params": {"temperature": 0}}
            reply = server.post("/generate", body).json()
            assert reply["text"].startswith(" 5, 6, 7")
            assert accepted([reply]) > 0
            assert "Traceback" not in server.log
    finally:
        shutil.rmtree(venv)  # It takes several gigabytes.
