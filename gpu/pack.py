"""`make gpu-bundle`: fetch SGLang and the missing wheels for Python 3.12 on x86-64."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from sgl_eagle.patching.releases import DEFAULT_VERSION, PINS, sha256

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "gpu-bundle"
MIB = 1 << 20
LIMIT = 62 * MIB
SGLANG_TAG = "cp312-cp312-manylinux_2_34_x86_64"
# pip matches a platform's name exactly, so every glibc that a wheel may name is listed.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 35))]


def download(folder: Path, *requirements: str | Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += ["--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*command, "--dest", folder, *requirements], check=True)


def trim(wheel: Path, trimmed: Path) -> None:
    """Leave out the Rust extensions, which have Python fallbacks, and the diffusion server."""
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(trimmed, "w") as new:
        for entry in old.infolist():
            name = entry.filename
            if not name.endswith(".so") and not name.startswith("sglang/multimodal_gen/"):
                new.writestr(entry, old.read(entry))


def check_size(root: Path, bundle: Path, limit: int = LIMIT) -> str:
    """Counts what travels to the GPU machine: the bundle, and all that git does not ignore."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=root, text=True).split("\0")
    checkout, packed = (
        sum(file.stat().st_size for file in files if file.is_file())
        for files in ((root / name for name in names), bundle.rglob("*"))
    )
    sizes = (
        f"{bundle.name}/ ({packed / MIB:.1f} MiB) and the checkout ({checkout / MIB:.1f} MiB) "
        f"take {(packed + checkout) / MIB:.1f} MiB"
    )
    if packed + checkout >= limit:
        sys.exit(f"{sizes}, and must stay under {limit / MIB:g}. Remove or ignore large files.")
    return f"{sizes} of {limit / MIB:g}."


def main() -> None:
    shutil.rmtree(BUNDLE, ignore_errors=True)
    download(BUNDLE / "wheels", "-r", ROOT / "gpu/wheels.txt", "-c", ROOT / "constraints.txt")
    with tempfile.TemporaryDirectory() as scratch:
        download(Path(scratch), f"sglang=={DEFAULT_VERSION}")
        (wheel,) = Path(scratch).iterdir()
        found, pin = sha256(wheel), PINS[DEFAULT_VERSION][SGLANG_TAG]
        if found != pin:
            sys.exit(f"{wheel.name} has sha256 {found}, expected {pin}. Check pip's index.")
        trim(wheel, BUNDLE / "sglang.whl")
    print(check_size(ROOT, BUNDLE))


if __name__ == "__main__":
    main()
