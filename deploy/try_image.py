"""Build the Dockerfile with buildah, and use the image as an operator would.

It needs root, buildah and debootstrap. It needs no Docker engine and pulls no image.
"""

import argparse
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
DEBIAN, BASE, IMAGE = "sgl-eagle-debian", "sgl-eagle-base", "sgl-eagle-tried"
CHROOT = "--isolation=chroot"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
HUB_SETTINGS = (
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
)
START_SECONDS = 1800


def expect(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def buildah(*arguments: str) -> str:
    command = ["buildah", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def exists(image: str) -> bool:
    return subprocess.run(["buildah", "images", image], capture_output=True).returncode == 0


@contextlib.contextmanager
def container_of(image: str) -> Iterator[str]:
    container = buildah("from", "--pull-never", image)
    try:
        yield container
    finally:
        buildah("rm", container)


def make_debian(scratch: Path) -> None:
    """What debian:bookworm-slim holds, made from Debian's packages."""
    folder = str(scratch / "debian")
    mirror = os.environ.get("DEBIAN_MIRROR", "").split()
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", folder, *mirror], check=True)
    with container_of("scratch") as container:
        buildah("add", container, folder, "/")
        buildah("commit", "--format=docker", container, DEBIAN)


def pip_mounts(scratch: Path) -> list[str]:
    """This shell's PIP_ variables and the files that they name, as mounts, which no layer keeps."""
    lines, mounts = ["[global]"], [f"--volume={scratch}/pip.conf:/etc/pip.conf:ro"]
    for name, value in os.environ.items():
        if name.startswith("PIP_"):
            if value.startswith("/") and Path(value).exists():
                inside = f"/run/{name}"
                mounts.append(f"--volume={value}:{inside}:ro")
                value = inside
            lines.append(f"{name.removeprefix('PIP_').lower().replace('_', '-')} = {value}")
    (scratch / "pip.conf").write_text("\n".join(lines))
    return mounts


def build(scratch: Path, tag: str, base: str, *flags: str) -> None:
    # Only Docker's format has a place for HEALTHCHECK.
    command = ["buildah", "bud", CHROOT, "--format=docker", "--pull-never", f"--tag={tag}"]
    command += [f"--build-arg=SGLANG_IMAGE={base}", f"--build-arg=DEBIAN_IMAGE={DEBIAN}"]
    built = subprocess.run([*command, *pip_mounts(scratch), *flags, ROOT])
    expect(built.returncode == 0, f"{tag} is built on {base}")


def ask(url: str, key: str = "", body: object = None) -> tuple[int | None, str]:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=600) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""
    except OSError:
        return None, ""


def processes_of(uid: int) -> dict[int, str]:
    """The command lines of a user's processes, but for zombies and buildah's own."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_uid == uid and (words := (folder / "cmdline").read_text()):
                found[int(folder.name)] = words.replace("\0", " ")
    return {pid: line for pid, line in found.items() if not line.startswith("buildah")}


def use(container: str, config: dict[str, Any], scratch: Path) -> None:
    uid, key, cache = int(config["User"].partition(":")[0]), secrets.token_hex(), scratch / "cache"
    cache.mkdir()
    os.chown(cache, uid, 0)
    run = ["buildah", "run", CHROOT, f"--volume={cache}:/cache", f"--env=SGL_EAGLE_API_KEY={key}"]
    # The model is downloaded as this machine would download it.
    run += [f"--volume={os.environ.get('SSL_CERT_FILE', CERTIFICATES)}:{CERTIFICATES}:ro"]
    run += [f"--env={name}={os.environ[name]}" for name in HUB_SETTINGS if name in os.environ]
    run += [f"--env=SSL_CERT_FILE={CERTIFICATES}", container, "--"]

    def health() -> tuple[int, str]:
        command = [*run, *config["Healthcheck"]["Test"][1:]]
        check = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(check.stdout, end="")
        return check.returncode, check.stdout.strip()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    server = subprocess.Popen([*run, *config["Entrypoint"], *config["Cmd"], f"--port={port}"])
    while not processes_of(uid) and server.poll() is None:
        time.sleep(0.1)
    expect(health() == (1, f"{url}/health: no answer"), "the health check fails during the start")
    deadline = time.monotonic() + START_SECONDS
    while ask(f"{url}/ready")[0] != 200 and server.poll() is None and time.monotonic() < deadline:
        time.sleep(1)
    expect(health() == (0, f"{url}/health: 200"), "the health check passes once it is ready")

    written = subprocess.run([*run, "touch", "/data/drafter"]).returncode == 0
    expect(written, "its user can write to /data")
    running = processes_of(uid)
    expect(uid and len(running) > 1, f"{len(running)} processes run as user {uid}")
    expect(not any(key in line for line in running.values()), "none has the key in its arguments")
    question = {"role": "user", "content": "What is the capital of France?"}
    chat = {"messages": [question], "temperature": 0, "max_tokens": 32}
    status, reply = ask(f"{url}/v1/chat/completions", key, chat)
    answer = json.loads(reply)["choices"][0]["message"]["content"] if status == 200 else status
    expect("Paris" in str(answer), f"the server answers: {answer}")
    expect(ask(f"{url}/v1/chat/completions", "wrong", chat)[0] == 401, "a wrong key gets 401")
    expect("sgl_eagle:rounds_total" in ask(f"{url}/metrics")[1], "/metrics is on")

    os.kill(min(running), signal.Signals[config["StopSignal"]])
    expect(server.wait(60) == 0, f"{config['StopSignal']} stops it with status 0")
    expect(not processes_of(uid), "no process is left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", nargs="?", default=BASE, help="a local image with SGLang, or cpu")
    base = parser.parse_args().base
    if os.getpid() != 1:
        # A chroot sees every process, and the health check looks for the server under PID 1. The
        # namespace also ends all that is left in it when we end.
        unshare = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv])
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if not exists(DEBIAN):
            make_debian(scratch)
        if base == BASE and not exists(BASE):
            build(scratch, BASE, "cpu", "--target=cpu")
        build(scratch, IMAGE, base)
        try:
            config = json.loads(buildah("inspect", "--type=image", IMAGE))["Docker"]["config"]
            with container_of(IMAGE) as container:
                use(container, config, scratch)
        finally:
            buildah("rmi", IMAGE)


if __name__ == "__main__":
    main()
