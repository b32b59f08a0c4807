"""What a long run remembers of its samples: their ids, and hashes of their prompts."""

import hashlib


class IdSet:
    """A bitmap of sample ids, as a plain set would grow by tens of bytes a sample.

    The bitmap is paged, so a stray large id costs one page.
    """

    _PAGE = 1 << 13

    def __init__(self) -> None:
        self._pages: dict[int, int] = {}

    def add(self, number: int) -> None:
        page, bit = divmod(number, self._PAGE)
        self._pages[page] = self._pages.get(page, 0) | 1 << bit

    def __contains__(self, number: int) -> bool:
        page, bit = divmod(number, self._PAGE)
        return bool(self._pages.get(page, 0) >> bit & 1)


class SeenPrompts:
    """The prompts so far, as 64-bit hashes, so that a repeated one can be dropped."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def add(self, prompt_ids: list[int]) -> bool:
        """Whether the prompt is new."""
        key = int.from_bytes(hashlib.blake2b(repr(prompt_ids).encode(), digest_size=8).digest())
        new = key not in self._hashes
        self._hashes.add(key)
        return new
