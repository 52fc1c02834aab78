"""The encoding of objects that bare msgpack would not restore exactly.

A framed object is a prefix word, the lengths of its parts, and the parts, each aligned: first a
stream, then the arrays and long byte strings that the stream refers to by number. The stream is
msgpack in which a list that starts with a marker stands for another type, or else a pickle.
"""

import io
import pickle
import struct
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import msgpack
import numpy as np
from msgpack import unpackb
from numpy import ndarray

from aiompi.datatypes.buffers import NOTHING, Buffer, Chain
from aiompi.datatypes.elements import OBJECT
from aiompi.leaf.memory import Span

FRAMED = 0xC1
"""The one byte that msgpack never starts with."""
MARKED, PICKLED = 1, 2
WORD = 8
PREFIX = struct.Struct("=BBxxI")
pack_prefix, unpack_prefix = PREFIX.pack, PREFIX.unpack
ALIGNMENT = 16
ALIGNMENT_MASK = ALIGNMENT - 1
JOIN_LIMIT = 32 * 1024
"""Parts shorter than this are copied together, which costs less than sending them one by one."""
JOINED_MESSAGE = 64 * 1024
MAX_DEPTH = 200
PADDING = Span(bytes(ALIGNMENT))

TUPLE, SET, FROZENSET, COMPLEX, BIG_INT, BYTES, BYTEARRAY, ARRAY, SCALAR = [
    msgpack.ExtType(code, b"") for code in range(9)
]
COLLECTIONS: dict[type, Any] = {tuple: TUPLE, set: SET, frozenset: FROZENSET}
NUMBERS = {code: np.dtype(code) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
EMPTY_TUPLE = ()
"""There is only one, so it may appear in any number of places."""
NUMPY_SCALARS = (np.number, np.bool_)


class NeedsPickle(Exception):
    """The object holds something that only pickle carries."""


class Marker:
    """Rewrites one object into plain types and markers, and collects its parts."""

    def __init__(self, keep_aliases: bool) -> None:
        self.keep_aliases = keep_aliases
        self.seen: set[int] = set()
        self.parts: list[Any] = []

    def mark(self, value: Any, depth: int) -> Any:
        """What msgpack is to pack in place of ``value``."""
        kind = type(value)
        if kind is str or kind is float or kind is bool or value is None:
            return value
        if kind is int:
            if value.bit_length() < 64:
                return value
            return [BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
        if kind is bytes:
            return value if len(value) < JOIN_LIMIT else [BYTES, self._add(value)]
        if kind is complex:
            return [COMPLEX, value.real, value.imag]
        if kind is not ndarray and isinstance(value, NUMPY_SCALARS) and kind is value.dtype.type:
            return [SCALAR, _code(value.dtype), value.tobytes()]
        self._visit(value, depth)
        if kind is ndarray:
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
        if self.keep_aliases and container is not EMPTY_TUPLE:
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
        block = Span.__new__(Span)
        if dtype.isbuiltin == 1 and block.hold_block(array) >= 0:
            return [ARRAY, dtype.char, list(array.shape), False, self._add(block)]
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

    def _add(self, part: Any) -> int:
        self.parts.append(part)
        return len(self.parts)


class Key:
    """A marked list as a dict key, which must be hashable until it is packed."""

    def __init__(self, marked: list[Any]) -> None:
        self.marked = marked


def new_packer(errors: str | None = None) -> Callable[[Any], bytes]:
    """What packs a plain or a marked object. With ``errors``, it encodes every str afresh."""
    return msgpack.Packer(
        default=attrgetter("marked"), strict_types=True, unicode_errors=errors
    ).pack


def _code(dtype: np.dtype[Any]) -> str:
    # The character tells long from long long, which `str` does not.
    return dtype.char if dtype.isbuiltin == 1 else dtype.str


class ExactPickler(pickle.Pickler):
    """Pickle would restore a read-only array as read-only, and a long long as a long."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ndarray and not value.flags.writeable:
            return value.copy("A").__reduce_ex__(5)
        if type(value) in (np.longlong, np.ulonglong):
            return type(value), (int(value),)
        return NotImplemented


def encode(value: Any, allow_pickle: bool, pack: Callable[[Any], bytes]) -> Buffer:
    """The framed message for ``value``. Raises whatever pickling it raises."""
    marker = Marker(keep_aliases=allow_pickle)
    try:
        marked = marker.mark(value, 0)
    except NeedsPickle as reason:
        if not allow_pickle:
            raise TypeError(f"{reason} needs pickle, and allow_pickle is False") from None
    else:
        return _frame(MARKED, [pack(marked), *marker.parts])
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    ExactPickler(file, 5, buffer_callback=buffers.append).dump(value)
    return _frame(PICKLED, [file.getvalue(), *[buffer.raw() for buffer in buffers]])


def _frame(form: int, parts: list[Any]) -> Buffer:
    spans = [part if type(part) is Span else _span_of(part) for part in parts]
    head = Span.__new__(Span)
    head.allocate(WORD + WORD * len(parts))
    head.write(0, _span_of(pack_prefix(FRAMED, form, len(parts))), 0, WORD)
    total = head.nbytes
    for index, span in enumerate(spans):
        head.set_word(WORD + WORD * index, span.nbytes)
        total += _padding(total) + span.nbytes
    if total <= JOINED_MESSAGE:
        return _join([head, *spans], 0)
    links: list[Span] = []
    run, start, borrowed = [head], 0, False
    for index, span in enumerate(spans):
        if span.nbytes < JOIN_LIMIT:
            run.append(span)
            continue
        joined = _join([*run, NOTHING], start)  # the empty part brings the padding
        links += [joined, span]
        run, start = [], start + joined.nbytes + span.nbytes
        borrowed = borrowed or type(parts[index]) is not bytes
    if not links:
        return _join(run, 0)
    links.append(_join(run, start))
    return Chain([span for span in links if span.nbytes], OBJECT, borrowed)


def _span_of(memory: Any) -> Span:
    span = Span.__new__(Span)
    span.hold(memory)
    return span


def _padding(position: int) -> int:
    return -position & ALIGNMENT_MASK


def _join(spans: list[Span], start: int) -> Buffer:
    """A copy of ``spans``, each aligned in a message in which the copy begins at ``start``."""
    end = start
    for span in spans:
        end += _padding(end) + span.nbytes
    joined = Buffer.__new__(Buffer)
    joined.clear()
    joined.allocate(end - start)
    position = 0
    for span in spans:
        gap = _padding(start + position)
        joined.write(position, PADDING, 0, gap)
        joined.write(position + gap, span, 0, span.nbytes)
        position += gap + span.nbytes
    # So that this rank, if it decodes the message, does so from a copy.
    joined.freeze()
    joined.size, joined.element = joined.nbytes, OBJECT
    return joined


def decode(payload: Span, allow_pickle: bool) -> Any:
    """The object in a framed message. Its arrays are views of ``payload``."""
    _, form, count = unpack_prefix(payload.read(0, WORD))
    position = WORD + WORD * count
    parts = []
    for index in range(count):
        length = payload.word(WORD + WORD * index)
        position += _padding(position)
        parts.append(payload.view(position, length))
        position += length
    if position != payload.nbytes:
        raise ValueError(f"its parts take {position} bytes of {payload.nbytes}")
    if form == PICKLED:
        if not allow_pickle:
            raise TypeError("it is a pickle, and allow_pickle is False")
        return pickle.loads(parts[0], buffers=parts[1:])
    return unpackb(
        parts[0],
        list_hook=partial(_restore, parts),
        ext_hook=_restorer,
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )


class Restorer:
    """What a marker is read as: it rebuilds the value from the rest of its list."""

    def __init__(self, restore: Callable[..., Any]) -> None:
        self.restore = restore


def _restorer(code: int, data: bytes) -> Restorer:
    return RESTORERS[code]


def _restore(parts: list[memoryview], items: list[Any]) -> Any:
    if not items or type(items[0]) is not Restorer:
        return items
    restorer, items[0] = items[0], parts
    return restorer.restore(*items)


def _restore_array(
    parts: list[memoryview], code: Any, shape: list[int], fortran: bool, part: int
) -> Any:
    if type(code) is str and code in NUMBERS and not fortran:
        array = ndarray(shape, NUMBERS[code], parts[part])
        if array.nbytes != len(parts[part]):
            raise ValueError(f"an array of {array.nbytes} bytes has {len(parts[part])}")
        return array
    # frombuffer refuses dtypes with objects, which a peer could otherwise use to forge pointers.
    flat = np.frombuffer(parts[part], np.dtype(code))
    return flat.reshape(shape, order="F") if fortran else flat.reshape(shape)


def _used_up(parts: list[memoryview], number: int) -> memoryview:
    # Or a short stream could have one long part copied over and over.
    part, parts[number] = parts[number], memoryview(b"")
    return part


RESTORERS = {
    TUPLE.code: Restorer(lambda _, *items: items),
    SET.code: Restorer(lambda _, *items: set(items)),
    FROZENSET.code: Restorer(lambda _, *items: frozenset(items)),
    COMPLEX.code: Restorer(lambda _, real, imaginary: complex(real, imaginary)),
    BIG_INT.code: Restorer(lambda _, digits: int.from_bytes(digits, signed=True)),
    BYTES.code: Restorer(lambda parts, part: bytes(_used_up(parts, part))),
    BYTEARRAY.code: Restorer(lambda parts, part: bytearray(_used_up(parts, part))),
    ARRAY.code: Restorer(_restore_array),
    SCALAR.code: Restorer(lambda _, code, raw: np.frombuffer(raw, code)[0]),
}
