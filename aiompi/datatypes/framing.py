"""The encoding of objects that bare msgpack would not restore exactly.

A framed object is a prefix, the lengths of its parts, and the parts, each aligned: first a stream,
then the arrays and long byte strings that the stream refers to by number. The stream is msgpack
in which a list that starts with a marker stands for another type, or else a pickle.
"""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from aiompi.datatypes.buffers import Buffer, Chain
from aiompi.datatypes.elements import OBJECT
from aiompi.leaf.memory import Span

FRAMED = 0xC1
"""The one byte that msgpack never starts with."""
MARKED, PICKLED = 1, 2
PREFIX = struct.Struct("=BBxxI")
ALIGNMENT = 16
JOIN_LIMIT = 32 * 1024
"""Parts shorter than this are copied together, which costs less than sending them one by one."""
JOINED_MESSAGE = 64 * 1024
MAX_DEPTH = 200

Part = bytes | memoryview
TUPLE, SET, FROZENSET, COMPLEX, BIG_INT, BYTES, BYTEARRAY, ARRAY, SCALAR = MARKERS = [
    msgpack.ExtType(code, b"") for code in range(9)
]
COLLECTIONS: dict[type, Any] = {tuple: TUPLE, set: SET, frozenset: FROZENSET}
ATOMS = frozenset({str, float, bool, type(None)})


class NeedsPickle(Exception):
    """The object holds something that only pickle carries."""


class Marker:
    """Rewrites one object into plain types and markers, and collects its parts."""

    def __init__(self, keep_aliases: bool) -> None:
        self.keep_aliases = keep_aliases
        self.seen: set[int] = set()
        self.parts: list[Part] = []

    def mark(self, value: Any, depth: int) -> Any:
        """What msgpack is to pack in place of ``value``."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is int:
            if value.bit_length() < 64:
                return value
            return [BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
        if kind is bytes:
            return value if len(value) < JOIN_LIMIT else [BYTES, self._add(value)]
        if kind is complex:
            return [COMPLEX, value.real, value.imag]
        if isinstance(value, np.number | np.bool_) and kind is value.dtype.type:
            return [SCALAR, _code(value.dtype), value.tobytes()]
        self._visit(value, depth)
        if kind is np.ndarray:
            return self._mark_array(value)
        if kind is dict:
            return self._mark_dict(value, depth + 1)
        if kind is list:
            return [self.mark(item, depth + 1) for item in value]
        if kind in COLLECTIONS:
            return [COLLECTIONS[kind], *[self.mark(item, depth + 1) for item in value]]
        if kind is bytearray:
            return [BYTEARRAY, self._add(memoryview(value))]
        raise NeedsPickle(f"a {kind.__module__}.{kind.__qualname__}")

    def _visit(self, container: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise NeedsPickle(f"a cycle, or more than {MAX_DEPTH} levels of nesting")
        if self.keep_aliases:
            if id(container) in self.seen:
                raise NeedsPickle("one object in two places")
            self.seen.add(id(container))

    def _mark_dict(self, mapping: dict[Any, Any], depth: int) -> Any:
        marked = {}
        for key, item in mapping.items():
            plain_key = key if type(key) is str else self.mark(key, depth)
            marked[Key(plain_key) if type(plain_key) is list else plain_key] = self.mark(
                item, depth
            )
        return marked

    def _mark_array(self, array: Any) -> Any:
        dtype = array.dtype
        if dtype.hasobject or dtype.isbuiltin == 2 or dtype.metadata or not dtype.itemsize:
            raise NeedsPickle(f"an array of dtype {dtype}")
        fortran = array.flags.fnc
        flat = array.ravel("F" if fortran else "C")
        code = _code(dtype) if dtype.names is None else self._mark_record(dtype)
        return [ARRAY, code, list(array.shape), fortran, self._add(flat.view(np.uint8).data)]

    def _mark_record(self, dtype: Any) -> Any:
        if dtype.names is None:
            if dtype.subdtype is None:
                return _code(dtype)
            return [TUPLE, self._mark_record(dtype.base), [TUPLE, *dtype.shape]]
        fields = [dtype.fields[name] for name in dtype.names]
        if any(len(field) > 2 for field in fields):
            raise NeedsPickle("a record with titles")
        return {
            "names": list(dtype.names),
            "formats": [self._mark_record(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }

    def _add(self, part: Part) -> int:
        self.parts.append(part)
        return len(self.parts)


class Key:
    """A marked list as a dict key, which must be hashable until it is packed."""

    def __init__(self, marked: list[Any]) -> None:
        self.marked = marked


def _code(dtype: np.dtype[Any]) -> str:
    # The character tells long from long long, which `str` does not.
    return dtype.char if dtype.isbuiltin == 1 else dtype.str


class ExactPickler(pickle.Pickler):
    """Pickle would restore a read-only array as read-only, and a long long as a long."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.copy("A").__reduce_ex__(5)
        if type(value) in (np.longlong, np.ulonglong):
            return type(value), (int(value),)
        return NotImplemented


def encode(value: Any, allow_pickle: bool) -> Buffer:
    """The framed message for ``value``. Raises whatever pickling it raises."""
    marker = Marker(keep_aliases=allow_pickle)
    try:
        marked = marker.mark(value, 0)
    except NeedsPickle as reason:
        if not allow_pickle:
            raise TypeError(f"{reason} needs pickle, and allow_pickle is False") from None
    else:
        stream = msgpack.packb(
            marked, default=lambda key: key.marked, unicode_errors="surrogatepass"
        )
        return _frame(MARKED, [stream, *marker.parts])
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    ExactPickler(file, 5, buffer_callback=buffers.append).dump(value)
    return _frame(PICKLED, [file.getvalue(), *[buffer.raw() for buffer in buffers]])


def _frame(form: int, parts: list[Part]) -> Buffer:
    lengths = [len(part) for part in parts]
    run: list[Part] = [struct.pack(f"=BBxxI{len(parts)}Q", FRAMED, form, len(parts), *lengths)]
    position = len(run[0])
    apart = position + sum(lengths) + ALIGNMENT * len(parts) > JOINED_MESSAGE
    spans: list[Span] = []
    borrowed = False
    for part in parts:
        padding = -position % ALIGNMENT
        position += padding + len(part)
        run.append(bytes(padding))
        if apart and len(part) >= JOIN_LIMIT:
            spans += [Span(b"".join(run)), Span(part)]
            borrowed = borrowed or type(part) is not bytes
            run = []
        else:
            run.append(part)
    spans.append(Span(b"".join(run)))
    if len(spans) > 1:
        return Chain([span for span in spans if span.nbytes], OBJECT, borrowed)
    buffer = Buffer()
    buffer.cover(spans[0], 0, position, OBJECT)
    return buffer


def decode(payload: memoryview, allow_pickle: bool) -> Any:
    """The object in a framed message. Its arrays are views of ``payload``."""
    _, form, count = PREFIX.unpack_from(payload)
    position = PREFIX.size + 8 * count
    parts = []
    for length in payload[PREFIX.size : position].cast("Q"):
        position += -position % ALIGNMENT
        parts.append(payload[position : position + length])
        position += length
    if position != len(payload):
        raise ValueError(f"its parts take {position} bytes of {len(payload)}")
    if form == PICKLED:
        if not allow_pickle:
            raise TypeError("it is a pickle, and allow_pickle is False")
        return pickle.loads(parts[0], buffers=parts[1:])

    def restore(items: list[Any]) -> Any:
        if items and type(items[0]) is Restorer:
            return items[0].restore(parts, *items[1:])
        return items

    return msgpack.unpackb(
        parts[0],
        list_hook=restore,
        ext_hook=lambda code, _: RESTORERS[code],
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )


class Restorer:
    """What a marker is read as: it rebuilds the value from the rest of its list."""

    def __init__(self, restore: Callable[..., Any]) -> None:
        self.restore = restore


def _restore_array(parts: list[Part], code: Any, shape: list[int], fortran: bool, part: int) -> Any:
    # frombuffer refuses dtypes with objects, which a peer could otherwise use to forge pointers.
    return np.frombuffer(parts[part], np.dtype(code)).reshape(shape, order="F" if fortran else "C")


RESTORERS = {
    TUPLE.code: Restorer(lambda _, *items: items),
    SET.code: Restorer(lambda _, *items: set(items)),
    FROZENSET.code: Restorer(lambda _, *items: frozenset(items)),
    COMPLEX.code: Restorer(lambda _, real, imaginary: complex(real, imaginary)),
    BIG_INT.code: Restorer(lambda _, digits: int.from_bytes(digits, signed=True)),
    BYTES.code: Restorer(lambda parts, part: bytes(parts[part])),
    BYTEARRAY.code: Restorer(lambda parts, part: bytearray(parts[part])),
    ARRAY.code: Restorer(_restore_array),
    SCALAR.code: Restorer(lambda _, code, raw: np.frombuffer(raw, code)[0]),
}
