"""Detect thinking that leaks into `content`, because no parser or the wrong one is set."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sgl_eagle.common.think_tags import ANY_TAG, FORMAT_OF, OPEN, THINK_PARSERS

logger = logging.getLogger(__name__)


class LeakWatch:
    """Reads one reply, and calls `report` at most once, with the tag that gave it away.

    Only the first tag matters: an opening one at the very start, or a closing one anywhere. Other
    tags are quotations, and so is any tag in a reply whose reasoning was separated.
    """

    def __init__(self, report: Callable[[str], None], unparsed_block: bool = False) -> None:
        self._report = report
        self._unparsed_block = unparsed_block  # The prompt opened a block, and nothing reads it.
        self._held = ""
        self._at_start = True
        self._done = False

    def feed(self, reasoning: str | None, content: str | None) -> None:
        self._done = self._done or bool(reasoning)
        if self._done or not content:
            return
        text = self._held + content
        if self._unparsed_block:
            self._done = True
            self._report(OPEN)
        elif tag := ANY_TAG.search(text):
            self._done = True
            leads = self._at_start and not text[: tag.start()].strip()
            if leads or tag[0] == FORMAT_OF[tag[0]].closing:
                self._report(tag[0])
        else:
            settled = ANY_TAG.settled(text)
            self._at_start = self._at_start and not text[:settled].strip()
            self._held = text[settled:]


def advice(tag: str, parser: str | None, suggestion: str | None) -> str:
    """What to do about a leak. `suggestion` is SGLang's reading of the template."""
    reader = FORMAT_OF[tag].parser
    if reader is None:
        return "SGLang has no --reasoning-parser for that format."
    readers = THINK_PARSERS if reader in THINK_PARSERS else {reader}
    if parser in readers:
        return (
            f"--reasoning-parser {parser} is set, but the prompt did not open a think block. If "
            "the model always thinks, pass a --chat-template that opens one."
        )
    return f"Restart with --reasoning-parser {suggestion if suggestion in readers else reader}."


class LeakReporter:
    """Warns of the first leak, and counts all. `labels` is None when metrics are off."""

    def __init__(self, labels: dict[str, str] | None) -> None:
        self._warned = False
        self._counter = None if labels is None else _counter(tuple(labels)).labels(**labels)

    def report(self, parser: str | None, suggestion: str | None, tag: str) -> None:
        if self._counter is not None:
            self._counter.inc()
        if not self._warned:
            self._warned = True
            logger.warning(
                "The model's thinking (%s) is reaching `content`. %s This is logged once; with "
                "--enable-metrics, sgl_eagle:reasoning_leaks_total counts every such reply.",
                tag,
                advice(tag, parser, suggestion),
            )


@functools.cache
def _counter(labels: tuple[str, ...]) -> Any:
    # Imported late: SGLang sets up multi-process metrics before the first import.
    from prometheus_client import Counter

    text = "Replies whose thinking reached the content."
    return Counter("sgl_eagle:reasoning_leaks_total", text, labels)
