"""`sgl-eagle doctor`: is this machine fit to serve?"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict

from sgl_eagle.doctor import diagnose


def run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="sgl-eagle doctor",
        description="Check the GPUs, driver, packages, patches and storage of this machine.",
    )
    parser.add_argument("--sglang", metavar="VERSION|WHEEL|DIR", help="the SGLang to patch")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    arguments = parser.parse_args(argv)
    findings = diagnose(arguments.sglang)
    failed = [finding.topic for finding in findings if finding.status == "fail"]
    if arguments.json:
        print(json.dumps({"ok": not failed, "findings": [*map(asdict, findings)]}, indent=2))
    else:
        print(*findings, sep="\n")
        print(f"Not fit to serve: see {', '.join(failed)}." if failed else "Fit to serve.")
    return 1 if failed else 0
