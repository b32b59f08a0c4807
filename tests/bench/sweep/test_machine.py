"""What a sweep records of the software, so that it never resumes with other code."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import sgl_eagle
from sgl_eagle.bench.sweep import machine


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    source, junk = Path(sgl_eagle.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path_factory.mktemp("code") / "sgl_eagle", ignore=junk)


@pytest.mark.parametrize(
    ("file", "matters"),
    [
        ("runtime/adapter.py", True),
        ("runtime/speculation/policy/costs.py", True),
        ("runtime/cpu/kernels/gemm.py", True),
        ("checkpoint/smollm2_135m/model.safetensors", True),
        ("bench/report/plots.py", False),
    ],
)
def test_the_digest_follows_what_the_server_runs(copy, monkeypatch, file, matters):
    def in_the_copy(name):
        return SimpleNamespace(__path__=[copy / name.removeprefix("sgl_eagle.")])

    monkeypatch.setattr(machine, "import_module", in_the_copy)
    before = machine._server_code()
    with (copy / file).open("r+b") as changed:
        changed.seek(0, os.SEEK_END)
        changed.write(b"\n")
    assert (machine._server_code() != before) == matters


def test_every_package_of_the_digest_exists():
    assert len(machine._server_code()) == 12
