"""GLM-5's K/V-only pass on each GPU's default cache, with SGLang believing that it is on CUDA."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree
from support import meta_gpu
from support.large_models import TARGETS
from support.servers import environment

GLM = TARGETS["glm"] | {"num_hidden_layers": 4, "indexer_rope_interleave": True}
FLAGS = (
    *("--speculative-algorithm=NEXTN", "--tp-size=8", "--cuda-graph-bs-decode=4"),
    "--eagle-kernels=torch",
)


@pytest.mark.parametrize(
    ("sm", "row_bytes"),
    [
        (100, 512 + 64),  # The latent and its RoPE key in FP8, with no scale.
        pytest.param(120, 512 + 4 * 4 + 64 * 2, marks=pytest.mark.full),  # Scales, and a bf16 key.
        pytest.param(90, (512 + 64) * 2, marks=pytest.mark.full),
    ],
)
def test_the_pass_writes_whole_rows_of_both_caches_captured_and_eagerly(tmp_path, sm, row_bytes):
    (tmp_path / "config.json").write_text(json.dumps(GLM))
    path = f"{patched_tree(find_source())}:{Path(meta_gpu.__file__).parents[2]}"
    done = subprocess.run(
        [sys.executable, "-m", "support.meta_mtp", str(sm), f"--model-path={tmp_path}", *FLAGS],
        env=environment({"PYTHONPATH": path}),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout)
    assert "run the whole drafter" not in found["log"]
    assert found["writes"] == [
        write
        for rows in (4, 5)
        for write in (["latent", rows, row_bytes, row_bytes], ["key", rows, 128])
    ]
