"""Refuse a request that is far too large, before it costs time and memory."""

from typing import Any

from fastapi import HTTPException, Request
from sglang.srt.runtime_context import get_serving
from starlette.types import Message, Receive

TEXT_MODEL_MIB = 32
MEDIA_MODEL_MIB = 512

# Prose and code take 3 to 5 bytes a token, so a prompt that fits is hardly ever counted twice.
_BYTES_PER_TOKEN = 8
_MIN_COUNTED_BYTES = 1 << 18
_PIECE_CHARACTERS = 1 << 15
# A cut through a token can turn it into this many.
_TOKENS_PER_CUT = 32


def limited_receive(request: Request, manager: Any) -> Receive:
    """Starlette's own limit answers in plain text that names no size, not in the route's format."""
    if "_from_tensor" in request.scope["path"]:  # These bodies are weights.
        return request.receive
    default = MEDIA_MODEL_MIB if manager.model_config.is_multimodal else TEXT_MODEL_MIB
    mebibytes = get_serving().max_request_mib or default
    declared, received = int(request.headers.get("content-length", 0)), 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if max(declared, received) <= mebibytes << 20:
            return message
        # A client that is cut off while it sends sees a broken pipe, and not the answer.
        while message.get("more_body"):
            message = await request.receive()
        raise HTTPException(
            413,
            f"The request's body is larger than this server's limit of {mebibytes} MiB. "
            "Send less, or start the server with a higher --max-request-mib.",
        )

    return receive


class TextLimit:
    """Counts a very long text's tokens piece by piece, and stops once they exceed the context."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._context = manager.model_config.context_len
        self._free_bytes = max(_BYTES_PER_TOKEN * self._context, _MIN_COUNTED_BYTES)

    def encode(self, text: str, **options: Any) -> list[int]:
        self.check(text)
        return self._manager.tokenizer.encode(text, **options)

    def check_request(self, request: Any) -> None:
        """An embedding request may ask for its text to be cut to the context."""
        if getattr(request, "embedding_truncate", None) not in ("START", "END"):
            self.check(request.text)

    def check(self, texts: object) -> None:
        """Takes a text or lists of them. Raises ValueError, which SGLang answers with 400."""
        if isinstance(texts, list):
            for text in texts:
                self.check(text)
        elif isinstance(texts, str) and self._is_long(texts) and self._overflows(texts):
            # Clients look for OpenAI's wording to know when to shorten a conversation.
            raise ValueError(
                f"This model's maximum context length is {self._context} tokens on this server. "
                f"The request has a text of {len(texts)} characters, which exceeds the maximum "
                "allowed length. Use a shorter input."
            )

    def _is_long(self, text: str) -> bool:
        if self._manager.allow_auto_truncate or self._manager.tokenizer is None:
            return False
        return len(text[: self._free_bytes + 1].encode(errors="replace")) > self._free_bytes

    def _overflows(self, text: str) -> bool:
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens += len(self._manager.tokenizer.encode(piece)) - _TOKENS_PER_CUT
            if tokens > self._context:
                return True
        return False
