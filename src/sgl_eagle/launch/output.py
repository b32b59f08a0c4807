"""The server's output on its way to the user.

One refusal during a start makes SGLang print a traceback from each process that hears of it. Those
are held back until the server is ready, so that a failed start can end in one message.
"""

import re
import tempfile
from typing import TextIO

_TRACEBACK = "Traceback (most recent call last):"
_BETWEEN_TRACEBACKS = ("During handling of the above", "The above exception was the direct cause")
# What SGLang says about a failure after the fact.
_AFTERMATH = re.compile(r"Received sigquit|kill_process_tree called|scheduler .* (died|is dead)")


class StartupFilter:
    def __init__(self, log: TextIO) -> None:
        self._log = log
        self._held: list[str] = []
        self._causes: list[str] = []
        self._in_traceback = False
        self._chained = False
        self._holding = True

    def feed(self, line: str) -> None:
        if self._holding and self._belongs_to_traceback(line):
            self._held.append(line)
        else:
            self._log.write(line)
            self._log.flush()

    def _belongs_to_traceback(self, line: str) -> bool:
        if _TRACEBACK in line:
            self._in_traceback = True
        elif line.startswith(_BETWEEN_TRACEBACKS):
            self._chained = True
        elif self._in_traceback and line.strip() and not line[0].isspace():
            if self._chained and self._causes:
                self._causes.pop()
            self._causes.append(line.strip())
            self._in_traceback = self._chained = False
        elif not self._in_traceback:
            return bool(self._causes) and (not line.strip() or bool(_AFTERMATH.search(line)))
        return True

    def ready(self) -> None:
        """The server survived whatever was held. Say so in a line each, and hold no more."""
        self._holding = False
        for cause in self._causes:
            print(f"sgl-eagle: SGLang started in spite of: {cause}", file=self._log)

    def failure(self) -> str | None:
        """The first exception of a failed start, and where its traceback was saved."""
        if not self._causes:
            return None
        with tempfile.NamedTemporaryFile(
            "w", prefix="sgl-eagle-", suffix=".log", delete=False
        ) as file:
            file.writelines(self._held)
        cause = re.sub(r"^(ValueError|RuntimeError|NotImplementedError): ", "", self._causes[0])
        return f"{cause}\n(The traceback is in {file.name}.)"
