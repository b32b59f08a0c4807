"""What a long run remembers about its samples, in next to no memory."""

import hashlib


class IdSet:
    """Sample ids, at a bit each. The bits come in pages, so a stray large id costs one page."""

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
    """A Bloom filter of 16 MB. After ten million prompts it takes 1 new one in 200 for old."""

    _BITS = 1 << 27
    _HASHES = 4

    def __init__(self) -> None:
        self._bits = bytearray(self._BITS // 8)

    def add(self, prompt_ids: list[int]) -> bool:
        """Whether the prompt is new."""
        digest = hashlib.blake2b(repr(prompt_ids).encode(), digest_size=4 * self._HASHES).digest()
        new = False
        for word in memoryview(digest).cast("I"):
            byte, bit = divmod(word % self._BITS, 8)
            new |= not self._bits[byte] >> bit & 1
            self._bits[byte] |= 1 << bit
        return new
