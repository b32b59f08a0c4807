"""The entry point of a standalone script, such as those in benchmarks/scripts."""

import sys
from collections.abc import Callable
from typing import NoReturn

from sgl_eagle.common.errors import SglEagleError


def run_script(main: Callable[[], int | None]) -> NoReturn:
    """Exit with the status of `main`. An expected failure prints one line and no traceback."""
    try:
        sys.exit(main())
    except SglEagleError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
