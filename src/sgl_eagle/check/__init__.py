"""Is a live server fit for use? `probe` asks it, `judge` gives verdicts, `report` prints them."""

from sgl_eagle.check.judge import judge, judge_error
from sgl_eagle.check.probe import ProbeSettings, probe
from sgl_eagle.check.report import CheckReport
from sgl_eagle.client.http import RequestError, server_root

__all__ = ["CheckReport", "ProbeSettings", "check_server"]


async def check_server(
    url: str, settings: ProbeSettings, api_key: str | None = None
) -> CheckReport:
    """Whatever the server does ends in the report. Only wrong usage raises."""
    url = server_root(url)
    try:
        return judge(await probe(url, settings, api_key))
    except RequestError as error:
        return judge_error(url, error)
