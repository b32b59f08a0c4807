"""SGLang 0.5.23 as an operator has it: installed with its CUDA packages, before sgl-eagle."""

import subprocess
import sys

VERSION = "0.5.23"


def install(venv, checkout):
    """Returns the environment's versions before and after sgl-eagle joins it.

    It borrows what this environment already has, which saves installing torch again.
    """
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    borrowed = [entry for entry in sys.path if entry.endswith("site-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    pip = [venv / "bin/python", "-m", "pip"]
    versions = []
    for package in (f"sglang=={VERSION}", checkout):
        subprocess.run([*pip, "install", "--quiet", "--no-compile", package], check=True)
        listed = subprocess.check_output([*pip, "list", "--format=freeze"], text=True)
        versions.append(set(listed.split()))
    return versions
