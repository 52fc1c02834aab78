"""The framing of control messages on a byte stream: a 4-byte length, then msgpack. No I/O.

It is used between a rank and its launcher, between the launcher and its agents, and on ports.
Tuples, ranges and sets arrive as lists. Any text and any integer arrive unchanged.
"""

import struct
from typing import Any

import msgpack

HEADER = struct.Struct("!I")
MAX_LENGTH = (1 << 32) - 1
_BIG_INTEGER = 0
"""The msgpack extension type of an integer of more than 64 bits."""


class FramingError(Exception):
    """The bytes on a stream are not a control message."""


def _to_packable(value: Any) -> Any:
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, hex(value).encode())
    return list(value)


def encode_message(message: object) -> bytes:
    """One message, with its header."""
    body: bytes = msgpack.packb(message, default=_to_packable, unicode_errors="surrogatepass")
    return HEADER.pack(len(body)) + body


def decode_header(data: bytes | bytearray, limit: int) -> int:
    """The length of the body that follows. Raises `FramingError` if it is above ``limit``."""
    length: int = HEADER.unpack_from(data)[0]
    if length > limit:
        raise FramingError(f"a message of {length} bytes, which is too long")
    return length


def decode_body(body: bytes | bytearray) -> Any:
    """The message in ``body``. Raises `FramingError` if it is malformed."""
    try:
        return msgpack.unpackb(
            body,
            ext_hook=lambda _, digits: int(digits, 16),
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except (TypeError, ValueError):
        raise FramingError("a message that can't be read") from None


class MessageDecoder:
    """Cuts a byte stream into messages of at most ``limit`` bytes each."""

    def __init__(self, limit: int = MAX_LENGTH) -> None:
        self._limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Return the messages that ``data`` completes. Raises `FramingError` for other bytes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= HEADER.size:
            end = HEADER.size + decode_header(buffer, self._limit)
            if len(buffer) < end:
                break
            messages.append(decode_body(buffer[HEADER.size : end]))
            del buffer[:end]
        return messages
