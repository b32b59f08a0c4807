"""The server's estimate of its speed-up, beside the ratio that a sweep measures.

    python benchmarks/scripts/speedup_estimate.py --concurrency 1 --repeats 24 --out DIR

Starts the default model under `off` and `auto`, and passes its flags to a sweep of the two. Give
one concurrency, as the estimate is of the last seconds' load. It is read as a scraper would read
it, and averaged over the readings taken while `auto` was at work.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, quantiles

from prometheus_client.parser import text_string_to_metric_families

from sgl_eagle.client.http import Client
from sgl_eagle.common.errors import SglEagleError
from sgl_eagle.common.script import run_script
from sgl_eagle.launch.options import parse_options
from sgl_eagle.launch.private_server import private_server

METRIC = "sgl_eagle:estimated_speedup"
POLL_SECONDS = 5


async def read_estimate(url: str, api_key: str | None) -> float | None:
    async with Client(url, api_key) as client:
        families = text_string_to_metric_families(await client.text("/metrics"))
    return next((each.samples[0].value for each in families if each.name == METRIC), None)


def main() -> None:
    off, auto = (
        parse_options([f"--speculation={mode}", "--enable-metrics", "--log-level=warning"])
        for mode in ("off", "auto")
    )
    readings: list[float] = []
    with (
        private_server(off) as off_url,
        private_server(auto) as auto_url,
        tempfile.TemporaryFile("w+") as report,
    ):
        urls = [f"--url=off={off_url}", f"--url=auto={auto_url}"]
        command = [
            str(Path(sys.executable).with_name("sgl-eagle")),
            "bench",
            "sweep",
            *urls,
            "--json",
        ]
        last = asyncio.run(read_estimate(auto_url, auto.api_key))
        with subprocess.Popen([*command, *sys.argv[1:]], stdout=report) as sweep:
            while sweep.poll() is None:
                time.sleep(POLL_SECONDS)
                estimate = asyncio.run(read_estimate(auto_url, auto.api_key))
                if estimate is not None and estimate != last:
                    readings.append(last := estimate)
        report.seek(0)
        if sweep.returncode or len(readings) < 2:
            raise SglEagleError("the sweep failed, or was too short for two readings.")
        rows = [row for row in json.load(report)["rows"] if row["arm"] == "auto"]
    low, *_, high = quantiles(readings, n=10)
    print(f"estimate {fmean(readings):.2f}; 80% of {len(readings)} in {low:.2f} to {high:.2f}")
    for row in rows:
        print(f"sweep at {row['concurrency']}: {row['ratio']}")


if __name__ == "__main__":
    run_script(main)
