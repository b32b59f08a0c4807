"""What a sweep records of the software, so that it never resumes with other code."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sgl_eagle

PRINT = "from sgl_eagle.bench.sweep.machine import _server_code; print(_server_code())"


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
def test_the_digest_follows_what_the_server_runs(tmp_path, file, matters):
    copy = tmp_path / "sgl_eagle"
    shutil.copytree(Path(sgl_eagle.__file__).parent, copy)
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {PRINT}"]
    before = subprocess.check_output(command)
    with (copy / file).open("ab") as changed:
        changed.write(b"\n")
    assert (subprocess.check_output(command) != before) == matters
