#!/bin/sh
# Usage: install.sh CHECKOUT
# Installs sgl-eagle beside an installed SGLang, and builds the patched tree in
# $SGL_EAGLE_READONLY_CACHE. No package that is already there changes.
set -eu
umask 022
export PYTHONSAFEPATH=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export SGL_EAGLE_CACHE="${SGL_EAGLE_READONLY_CACHE:?name the folder for the patched tree}"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# SGLang's images override some of SGLang's own pins, which pip's resolver would undo. So only
# what is missing is resolved, with everything else held at its version.
python3 -m pip install --no-deps "$1"
python3 -m pip list --format=freeze --exclude-editable >"$scratch/held"
python3 - >"$scratch/missing" <<'END'
import sys
from importlib.metadata import distributions, requires

from packaging.requirements import Requirement

if not any(distributions(name="sglang")):
    sys.exit("install.sh: SGLang is not installed. Build on one of SGLang's images.")
for needed in map(Requirement, requires("sgl-eagle")):
    if not needed.marker and not any(distributions(name=needed.name)):
        print(needed)
END
if [ -s "$scratch/missing" ]; then
    python3 -m pip install -c "$scratch/held" -r "$scratch/missing"
fi

# This fails on an unsupported SGLang, on an edit that does not fit and on a file that does not
# compile. The second run checks the published tree against its manifest.
tree=$(sgl-eagle patch apply)
test "$(sgl-eagle patch apply 2>&1)" = "$tree"
echo "install.sh: patched SGLang is in $tree"

# FlashInfer makes links inside its package of kernels as it loads them, whoever runs it.
cubins=$(python3 -c 'from importlib.util import find_spec
spec = find_spec("flashinfer_cubin")
print(spec.submodule_search_locations[0] if spec else "")')
if [ -d "$cubins/cubins" ] && [ -n "$cubins" ]; then
    find "$cubins/cubins" -type d -exec chmod g+w {} +
fi
