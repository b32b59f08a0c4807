"""`python -m sgl_eagle.drafter.builtin DRAFTER_FOLDER` makes a drafter the built-in one."""

import sys
from pathlib import Path

from sgl_eagle.checkpoint.builtin import SHIPPED, builtin_drafter, ship

__all__ = ["SHIPPED", "builtin_drafter", "ship"]

if __name__ == "__main__":
    ship(Path(sys.argv[1]))
