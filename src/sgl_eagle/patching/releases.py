"""The SGLang releases that the series supports, and the download of their wheels."""

import hashlib
import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

from packaging.tags import sys_tags
from packaging.version import Version

from sgl_eagle.common import cache
from sgl_eagle.common.console import say
from sgl_eagle.common.models import storage_advice
from sgl_eagle.patching.errors import SourceError

DEFAULT_VERSION = "1.0.1"

# The sha256 of each wheel of each supported version, by wheel tag.
PINS = {
    "1.0.1": {
        "cp311-cp311-manylinux_2_34_aarch64": (
            "22fe37653d694f66d64208ffb07315b4976faa8b11e1794c431c16125c8e4b1d"
        ),
        "cp311-cp311-manylinux_2_34_x86_64": (
            "c466be135c27d0366d0f9ccc00ba4a6e6cd01b0edfe7e43a1e1955cf5c1da0f0"
        ),
        "cp312-cp312-manylinux_2_34_aarch64": (
            "4f5c386bf5dde2dc481914c1f408f931e0cb54bcb0aa4bd77f51f165ab6aa864"
        ),
        "cp312-cp312-manylinux_2_34_x86_64": (
            "5afc54852b2842395dbac8ab3ac5fb8f87442a1ce0d2dac2accb1009c8d6ab15"
        ),
        "cp313-cp313-manylinux_2_34_aarch64": (
            "b359cfeb2e0798954beda9e633c124e3a2007f66b9d009ca6d00a5060819181d"
        ),
        "cp313-cp313-manylinux_2_34_x86_64": (
            "a9c348b76728a07aff92a94a22f3b1095142f3e9242dcf754461efad3b591a49"
        ),
    },
    "0.5.23": {
        "cp311-cp311-manylinux_2_34_aarch64": (
            "4d23d6abe82435c4b1b5db7b6d89e6f398d0128efbd9b873ac3a1ab6ea17b5ee"
        ),
        "cp311-cp311-manylinux_2_34_x86_64": (
            "00b3cd5b265ac76c64185fbb6b95424f324ddd9f428d0306b77bc9db9d859937"
        ),
        "cp312-cp312-manylinux_2_34_aarch64": (
            "2d538a89a6e7b1b0707e2ab7f8edef4af6a7beb5da661f9a231cddcdf5308417"
        ),
        "cp312-cp312-manylinux_2_34_x86_64": (
            "8d257a319395b322bb1be327d05e5528859358153c8563b04c0a4a3c8af164b6"
        ),
        "cp313-cp313-manylinux_2_34_aarch64": (
            "03b67b6b8206113aec8906b9b06b8e51139c4553dedac0650228a0ddbb43a4ef"
        ),
        "cp313-cp313-manylinux_2_34_x86_64": (
            "10f0b2b29c8fea616e4b27cbbbb147f32a879bf3db71c9767425a3d9d77a36cb"
        ),
    },
}

# Patches name a file by its place in the newest release. For each version that moved files, this
# gives the place that their code had before it.
MOVED_FILES = {
    "1": {
        "srt/managers/req.py": "srt/managers/schedule_batch.py",
        "srt/utils/device.py": "srt/utils/common.py",
    },
}


def file_in(version: str, file: str) -> str:
    """Where SGLang `version` keeps the code that the newest release has in `file`."""
    release = Version(Version(version).base_version)  # 1.0rc1 already has 1.0's layout.
    for moved_in in sorted(MOVED_FILES, key=Version, reverse=True):
        if release < Version(moved_in):
            file = MOVED_FILES[moved_in].get(file, file)
    return file


def is_supported(version: str) -> bool:
    """Whether `version` is a supported release, or a local build of one such as 1.0.1+cu130."""
    return Version(version).public in PINS


def nearest_supported(version: str) -> str:
    """The release whose patches are the best start for a port to `version`."""
    relatives = [known for known in PINS if Version(known).major == Version(version).major]
    return max(relatives, key=Version, default=DEFAULT_VERSION)


def require_supported(version: str, origin: str) -> None:
    if not is_supported(version):
        raise SourceError(
            f"SGLang {version} ({origin}) is not supported: the patch series is for "
            f"{', '.join(PINS)}. Pass --sglang {DEFAULT_VERSION}, or run "
            "`sgl-eagle patch check` on this version to see which anchors moved."
        )


def runnable_tags() -> list[str]:
    """The wheel tags that this interpreter can run, best first."""
    return [str(tag) for tag in sys_tags()]


def this_platform() -> str:
    parts = (platform.system(), platform.machine(), *platform.libc_ver())
    return f"Python {platform.python_version()} on {' '.join(filter(None, parts))}"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch_wheel(version: str) -> tuple[Path, str]:
    """The cached wheel of `version` and its sha256, which is checked if the version has pins."""
    tags = runnable_tags()
    pin = _pin(version, tags)
    if cached := _cached(version, tags, pin):
        return cached
    with cache.staging() as folder:
        if cached := _cached(version, tags, pin):
            return cached
        wheel = _download(version, folder)
        digest = sha256(wheel)
        if pin and digest != pin:
            raise SourceError(
                f"the downloaded {wheel.name} has sha256 {digest}, expected {pin}. "
                "Check pip's index settings, or pass a wheel that you trust with --sglang."
            )
        target = cache.cache_dir() / "wheels" / wheel.name
        target.parent.mkdir(exist_ok=True)
        return wheel.replace(target), digest


def _pin(version: str, tags: list[str]) -> str | None:
    if version not in PINS:
        return None
    for tag in tags:
        if tag in PINS[version]:
            return PINS[version][tag]
    raise SourceError(
        f"SGLang {version} has no wheel for {this_platform()}; it has {', '.join(PINS[version])}. "
        "Use one of those platforms, or pass your own build with --sglang."
    )


def _cached(version: str, tags: list[str], pin: str | None) -> tuple[Path, str] | None:
    for wheel in cache.entries("wheels"):
        if wheel.stem.removeprefix(f"sglang-{version}-") in tags:
            digest = sha256(wheel)
            if pin in (None, digest):
                return wheel, digest
    return None


def _download(version: str, folder: Path) -> Path:
    advice = "Or download the wheel elsewhere and pass it with --sglang."
    if importlib.util.find_spec("pip") is None:
        raise SourceError(
            f"fetching SGLang {version} needs pip, which {sys.executable} lacks. "
            f"Run `{sys.executable} -m ensurepip`. {advice}"
        )
    say(f"fetching the SGLang {version} wheel with pip")
    # Wheels only: pip would run a source distribution's build code before we could check its hash.
    options = ["--no-deps", "--only-binary=:all:", "--no-input", "--disable-pip-version-check"]
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-d", folder, f"sglang=={version}"],
        capture_output=True,
        text=True,
        errors="replace",
    )
    wheel = next(folder.glob("*.whl"), None)
    if pip.returncode or wheel is None:
        output = "".join(f"  {line}\n" for line in pip.stderr.strip().splitlines()[-5:])
        fix = "Check the network and pip's index settings"
        if remedy := storage_advice(output):
            fix = f"{remedy}, or choose other folders with SGL_EAGLE_CACHE and TMPDIR"
        raise SourceError(f"pip could not fetch SGLang {version}:\n{output}{fix}. {advice}")
    return wheel
