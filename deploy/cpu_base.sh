#!/bin/sh
# Usage: cpu_base.sh CHECKOUT VENV
# Turns a bare Debian into a base for install.sh: Python, SGLang, and what SGLang needs on a CPU.
set -eu
export DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
cd "$1"

apt-get update
apt-get install -y --no-install-recommends ca-certificates python3-venv
apt-get clean
rm -r /var/lib/apt/lists/*
python3 -m venv "$2"

"$2/bin/python" - <<'END'
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
Path("needed.txt").write_text("\n".join(project["dependencies"]))
Path("sglang.txt").write_text("\n".join(project["optional-dependencies"]["cuda"]))
END
# The server writes its bytecode under PYTHONPYCACHEPREFIX, and would never read any from here.
"$2/bin/pip" install --no-compile -c constraints.txt -r needed.txt
# SGLang's own requirements include CUDA's kernels.
"$2/bin/pip" install --no-compile --no-deps -r sglang.txt
