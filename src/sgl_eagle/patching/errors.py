"""The ways in which patching is expected to fail."""

from sgl_eagle.common.errors import SglEagleError


class SourceError(SglEagleError):
    """No usable pristine SGLang."""


class SeriesError(SglEagleError):
    """The series, or one of its patches, is declared wrongly."""


class PatchError(SglEagleError):
    """The series does not fit the source."""
