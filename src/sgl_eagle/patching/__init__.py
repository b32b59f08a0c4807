"""Find the pristine SGLang, apply the patch series and publish the patched tree.

The names here are all that a patch needs. They import no libcst, as a cached start never runs it.
"""

from sgl_eagle.patching.edits import (
    AddArgument,
    Append,
    InsertAfter,
    InsertBefore,
    Prepend,
    ReplaceExpression,
    ReplaceStatement,
    SwapImport,
)
from sgl_eagle.patching.series import Patch

__all__ = [
    "AddArgument",
    "Append",
    "InsertAfter",
    "InsertBefore",
    "Patch",
    "Prepend",
    "ReplaceExpression",
    "ReplaceStatement",
    "SwapImport",
]
