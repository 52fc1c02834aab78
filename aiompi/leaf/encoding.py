"""What a serializer needs below Python: byte streams, strings as stored, and a table by identity.

``encoding.pyx`` is the compiled version. Numbers are big-endian. A string's *width* is the bytes
that CPython stores for each character: 1, 2 or 4, and 0 for ASCII, which also takes one byte.
"""

import struct
import sys
from typing import Any

import numpy as np

from aiompi.leaf.memory import Span

NEW, UNFINISHED = -1, -2


def as_int64(value: int, otherwise: int) -> int:
    """``value`` if it fits in 64 bits with its sign, else ``otherwise``."""
    return value if -(1 << 63) <= value < 1 << 63 else otherwise


def bit_length(value: int) -> int:
    """The bits of its absolute value."""
    return value.bit_length()


def interned(value: Any) -> Any:
    """``value``, interned if it is exactly a ``str``."""
    return sys.intern(value) if type(value) is str else value


def may_recur(value: Any) -> bool:
    """False if only the container that the caller is looping over refers to ``value``.

    Only compiled code can tell, since the interpreter holds references of its own.
    """
    return True


def first_byte(span: Span) -> int:
    """Its first byte, or -1 if it is empty."""
    return span.read(0, 1)[0] if span.nbytes else -1


def string_width(text: str) -> int:
    """The width of ``text``."""
    return 0 if text.isascii() else 1 if max(text) <= "\xff" else 2 if max(text) <= "\uffff" else 4


def _stored(text: str) -> bytes:
    if text.isascii():
        return text.encode()
    characters = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return characters.astype(f"u{string_width(text)}").tobytes()


def span_of_text(text: str) -> Span:
    """The characters as they are stored."""
    return Span(_stored(text))


class StringBuilder:
    """Makes a ``str`` of ``width``, or ``bytes`` if that is None, from pieces of its memory."""

    def __init__(self, nbytes: int, width: int | None) -> None:
        self.width = width
        self.pieces: list[Any] = []

    def write(self, memory: Any) -> None:
        """Add whole characters."""
        if self.width is None:
            self.pieces.append(bytes(memory))
            return
        if self.width not in (0, 1, 2, 4):
            raise ValueError(f"a string can't have width {self.width}")
        characters = np.frombuffer(memory, f"u{self.width or 1}").astype("<u4")
        self.pieces.append(str(characters.data, "utf-32-le", "surrogatepass"))

    def finish(self) -> Any:
        """The string, or a `ValueError` if it has another width."""
        if self.width is None:
            return b"".join(self.pieces)
        text = "".join(self.pieces)
        if string_width(text) != self.width:
            raise ValueError(f"a string's characters do not have width {self.width}")
        return text


class Output:
    """Bytes that are being written."""

    def __init__(self) -> None:
        self.data = bytearray()

    @property
    def length(self) -> int:
        """The bytes so far."""
        return len(self.data)

    def put(self, code: int, number: int, width: int) -> int:
        """Add the byte ``code``, and then the lowest ``width`` bytes of ``number``."""
        self.data.append(code & 0xFF)
        if width:
            self.data += (number % (1 << 8 * width)).to_bytes(width)
        return 0

    def put_float(self, code: int, number: float) -> int:
        """Add the byte ``code``, and then 8 bytes."""
        self.data += struct.pack(">Bd", code, number)
        return 0

    def put_span(self, span: Span) -> int:
        """Add its bytes."""
        self.data += span.view(0, span.nbytes)
        return 0

    def put_string(self, string: str | bytes | bytearray) -> int:
        """Add its memory."""
        self.data += _stored(string) if isinstance(string, str) else string
        return 0

    def put_big_int(self, value: int, nbytes: int) -> int:
        """Add a signed number that fits in ``nbytes``."""
        self.data += value.to_bytes(nbytes, signed=True)
        return 0

    def move_to(self, span: Span) -> None:
        """Make ``span`` hold what was written, read-only, and start again."""
        span.hold(bytes(self.data))
        self.clear()

    def clear(self) -> None:
        """Start again."""
        self.data.clear()


class Input:
    """Bytes that are being read. Reading past their end is a `ValueError`."""

    def open(self, span: Span) -> None:
        """Read the memory that ``span`` has now."""
        self.data = span.view(0, span.nbytes)
        self.remaining = span.nbytes

    def close(self) -> None:
        """Let go of the memory."""
        self.data = memoryview(b"")
        self.remaining = 0

    def _take(self, nbytes: int) -> memoryview:
        if nbytes > self.remaining:
            raise ValueError("it ends in the middle of a value")
        start = len(self.data) - self.remaining
        self.remaining -= nbytes
        return self.data[start : start + nbytes]

    def unsigned(self, width: int) -> int:
        """Take a number of 1 to 8 bytes."""
        if width == 1 and self.remaining:
            self.remaining -= 1
            return self.data[~self.remaining]
        return int.from_bytes(self._take(width))

    def signed(self, width: int) -> int:
        """Take a number of 1 to 8 bytes."""
        return int.from_bytes(self._take(width), signed=True)

    def peek(self, width: int) -> int:
        """The next 1 to 3 bytes as a number, without taking them. -1 if there are fewer."""
        start = len(self.data) - self.remaining
        return int.from_bytes(self.data[start : start + width]) if width <= self.remaining else -1

    def take_float(self) -> float:
        """Take 8 bytes."""
        return float(struct.unpack(">d", self._take(8))[0])

    def take_bytes(self, nbytes: int) -> bytes:
        """Take a copy."""
        return bytes(self._take(nbytes))

    def take_bytearray(self, nbytes: int) -> bytearray:
        """Take a copy."""
        return bytearray(self._take(nbytes))

    def take_big_int(self, nbytes: int) -> int:
        """Take a signed number of any length."""
        return self.signed(nbytes)

    def take_utf8(self, nbytes: int) -> str:
        """Take a string, which may have surrogates."""
        return str(self._take(nbytes), "utf-8", "surrogatepass")

    def take_text(self, nbytes: int, width: int) -> Any:
        """Take a string as it is stored."""
        builder = StringBuilder(nbytes, width)
        builder.write(self._take(nbytes))
        return builder.finish()


class Memo:
    """Numbers objects from 0 in the order of their first visits, and keeps them alive."""

    def __init__(self) -> None:
        self.entries: dict[int, list[Any]] = {}
        self.numbered = 0

    def visit(self, value: Any, finished: bool) -> int:
        """``NEW`` at the first visit. Later its number, or ``UNFINISHED`` until it is finished."""
        entry = self.entries.get(id(value))
        if entry is None:
            self.entries[id(value)] = [self.numbered, finished, value]
            self.numbered += 1
            return NEW
        return int(entry[0]) if entry[1] else UNFINISHED

    def forbid(self, value: Any) -> None:
        """Make later visits give ``UNFINISHED``. It takes no number."""
        self.entries.setdefault(id(value), [-1, False, value])

    def finish(self, value: Any) -> None:
        """Finish an object that has been visited."""
        self.entries[id(value)][1] = True

    def clear(self) -> None:
        """Forget them all."""
        self.entries.clear()
        self.numbered = 0
