"""Objects as msgpack, written and read in one pass each.

A list that starts with a marker, which is an empty msgpack extension, stands for another type:

    [TUPLE | SET | FROZENSET, *items]     [COMPLEX, real, imaginary]     [DTYPE, description]
    [PART, memory]                        [SCALAR, type number, memory]  [SHARED, value]
    [ARRAY, type number or dtype, is Fortran, memory, *shape]            [VIEW, array, is read-only]

``memory`` is the bytes of a ``bytearray``, or the index of a part (see `framing`). A value that may
occur again is written behind ``SHARED``, and later as a ``REFERENCE`` to its number among those
values. Other extensions hold a ``BIG_INT``, and a ``str`` that is not ASCII as CPython stores it.

Reading those runs no code that the sender chose. Any other object is taken apart and rebuilt by the
rules of pickle protocol 5. A rank that refuses pickle refuses these markers, and cycles:

    [GLOBAL, module, qualified name]      [BUFFER, is read-only, memory]
    [CALL, function, arguments, [[items, mapping,] state]]

If ``function`` is None it is ``arguments[0].__new__``. If ``arguments`` is None, ``function`` is a
class, and the call is ``function.__new__(function)``.
"""

import copyreg
import pickle
from importlib import import_module
from pickle import PickleBuffer
from sys import modules
from types import FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from aiompi.datatypes.buffers import length_of
from aiompi.leaf import encoding
from aiompi.leaf.encoding import NEW, Input, Memo, Output
from aiompi.leaf.lock import reacquire, release_unless_polling
from aiompi.leaf.memory import Span
from aiompi.serialization import framing
from aiompi.serialization.framing import memory_of
from aiompi.serialization.pickling import GPU_CLASSES, reduce_device_array

# The first bytes of msgpack's values. BIN, EXT and STR are followed by a length of 1 byte, and the
# next two codes by one of 2 and 4. LIST and MAP start at 2 bytes; UINT, INT and FIXEXT go up to 8.
FIXMAP, FIXLIST, FIXSTR, NIL, FALSE, TRUE = 0x80, 0x90, 0xA0, 0xC0, 0xC2, 0xC3
BIN, EXT, FLOAT, UINT, INT, FIXEXT = 0xC4, 0xC7, 0xCB, 0xCC, 0xD0, 0xD4
STR, LIST, MAP, NEGATIVE = 0xD9, 0xDC, 0xDE, 0xE0

# The types of extensions. A text's is TEXT plus its width.
TUPLE, SET, FROZENSET, COMPLEX, BIG_INT, PART, ARRAY, SCALAR, SHARED, REFERENCE = range(10)
DTYPE, GLOBAL, CALL, BUFFER, TEXT = range(10, 15)
VIEW = TEXT + 5

JOIN_LIMIT, JOINED_MESSAGE = framing.JOIN_LIMIT, framing.JOINED_MESSAGE
MAX_WRITTEN_DEPTH = 280
"""Uncompiled, reading takes three frames for each level, and Python allows a thousand."""
MAX_DEPTH = 1024
NOT_SMALL = 1 - (1 << 63)
TOO_DEEP = f"more than {MAX_WRITTEN_DEPTH} levels of nesting"
PICKLE_IS_FASTER = __file__.endswith(".py")
"""Uncompiled, an object that needs pickle goes to `pickle` itself."""
UNBUILT = object()
"""A shared value that is still being read."""

NUMBERS: dict[int, Any] = {
    np.dtype(code).num: np.dtype(code)
    for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
}
SCALAR_TYPES = {dtype.type: number for number, dtype in NUMBERS.items()}
LAST_NUMPY_TYPE = np.dtype(np.half).num
DTypeMeta = type(np.dtype)
REDUCERS: dict[type, Any] = copyreg.dispatch_table
NEW_OBJECT = vars(copyreg)["__newobj__"]


class NeedsPickle(Exception):
    """The object holds something that only pickle carries."""


class MarkerEncoder:
    """Writes one object at a time. ``parts`` has the long memory that it left out, or is None."""

    def __init__(self) -> None:
        self.output = Output()
        self.memo = Memo()
        self.parts: list[Any] | None = None
        self.unshared: list[Any] = []
        """The mutable values that were written with no number, and that `memo` does not know."""
        self.is_plain: dict[type, bool] | None = None
        """What `_is_plain_instance` said of each class. A class may change between two messages."""
        self.allow_pickle = False
        self.token = 0
        """Set once it has given up the engine lock, because an object's own code may run."""

    def run(self, value: Any, allow_pickle: bool, stream: Span) -> list[Any] | None:
        """Make ``stream`` hold the msgpack for ``value``, and return the other parts, if any."""
        self.allow_pickle = allow_pickle
        try:
            self.write(value, 0)
            self.output.move_to(stream)
            return self.parts
        except RecursionError:  # uncompiled, each level takes several frames
            raise NeedsPickle(TOO_DEEP) from None
        finally:
            if self.token:
                token, self.token = self.token, 0
                reacquire(token)
            self.parts = self.is_plain = None
            self.output.clear()
            self.memo.clear()
            if self.unshared:
                del self.unshared[:]

    def write(self, value: Any, depth: int) -> int:
        """Write any value, which is inside ``depth`` others."""
        kind = type(value)
        if kind is float:
            self.output.put_float(FLOAT, value)
        elif kind is int:
            self._write_int(value)
        elif kind is str:
            shared = depth > 0 and encoding.may_recur(value) and len(value) > 1
            if not (shared and self._refer(value, True)):
                self._write_text(value)
        elif value is None:
            self.output.put(NIL, 0, 0)
        elif kind is bool:
            self.output.put(TRUE if value is True else FALSE, 0, 0)
        else:
            # References can't be counted for the outermost value, or if there may be weak ones.
            mutable = kind is dict or kind is list or kind is bytearray
            counted = depth > 0 and (mutable or kind is tuple or kind is bytes)
            finished = self.allow_pickle and (mutable or kind is set)
            if counted and not encoding.may_recur(value):
                if mutable:
                    self.unshared.append(value)
                self._write_compound(value, depth + 1)
            elif not self._refer(value, finished):
                self._write_compound(value, depth + 1)
                if not finished:
                    self.memo.finish(value)
        return 0

    def _write_int(self, value: Any) -> int:
        number = encoding.as_int64(value, NOT_SMALL)
        if -32 <= number < 128:
            self.output.put(number, 0, 0)
        elif number >> 16 == 0:
            self.output.put(UINT + 1, number, 2)
        elif number >> 31 == 0 or number >> 31 == -1:
            self.output.put(INT + 2, number, 4)
        elif number != NOT_SMALL:
            self.output.put(INT + 3, number, 8)
        else:
            self._write_big_int(value)
        return 0

    def _write_big_int(self, value: Any) -> int:
        nbytes = encoding.bit_length(value) // 8 + 1
        self._length(EXT, nbytes)
        self.output.put(BIG_INT, 0, 0)
        return self.output.put_big_int(value, nbytes)

    def _length(self, code: int, length: int) -> int:
        """The header of a BIN, EXT or STR."""
        if length < 1 << 8:
            self.output.put(code, length, 1)
        elif length < 1 << 16:
            self.output.put(code + 1, length, 2)
        else:
            self.output.put(code + 2, length, 4)
        return 0

    def _count(self, short_code: int, code: int, count: int) -> int:
        """The header of a LIST or MAP."""
        if count < 16:
            self.output.put(short_code | count, 0, 0)
        elif count < 1 << 16:
            self.output.put(code, count, 2)
        elif count >> 31 < 2:
            self.output.put(code + 1, count, 4)
        else:
            raise NeedsPickle(f"a container of {count} items")
        return 0

    def _marker(self, marker: int, count: int) -> int:
        """The start of a marked list, which ``count`` values follow."""
        if count < 15:
            return self.output.put(FIXLIST + 1 + count, EXT << 16 | marker, 3)
        self._count(FIXLIST, LIST, count + 1)
        return self.output.put(EXT, marker, 2)

    def _refer(self, value: Any, finished: bool) -> bool:
        """Write a reference to ``value`` and return True, or else prepare for later ones.

        ``finished`` says whether the reader will have the object before it reads what is inside.
        """
        number = self.memo.visit(value, finished)
        if number == NEW:
            self.output.put(FIXLIST + 2, EXT << 16 | SHARED, 3)
        elif number >> 8 == 0:
            self.output.put(FIXEXT, REFERENCE << 8 | number, 2)
        elif number >> 16 == 0:
            self.output.put(FIXEXT + 1, REFERENCE << 16 | number, 3)
        else:
            self._far_reference(number)
        return number != NEW

    def _far_reference(self, number: int) -> int:
        if number >> 32:
            raise NeedsPickle("a cycle" if number < 0 else "that many shared values")
        self.output.put(FIXEXT + 2, REFERENCE, 1)
        return self.output.put(number >> 24, number, 3)

    def _is_long(self, nbytes: int) -> bool:
        """Whether memory of this size is to be a part, and not copied into the stream."""
        return nbytes >= JOIN_LIMIT and self.output.length + nbytes > JOINED_MESSAGE

    def _write_part(self, part: Any) -> int:
        if self.parts is None:
            self.parts = []
        self.parts.append(part)
        return self._write_int(len(self.parts))

    def _write_text(self, text: str) -> int:
        width = encoding.string_width(text)
        nbytes = len(text) * (width or 1)
        if self._is_long(nbytes):
            self._marker(PART, 1)
            return self._write_part(text)
        if width:
            self._length(EXT, nbytes)
            self.output.put(TEXT + width, 0, 0)
        elif nbytes < 32:
            self.output.put(FIXSTR | nbytes, 0, 0)
        else:
            self._length(STR, nbytes)
        self.output.put_string(text)
        return 0

    def _write_bytes(self, data: bytes) -> int:
        if self._is_long(len(data)):
            self._marker(PART, 1)
            return self._write_part(data)
        self._length(BIN, len(data))
        self.output.put_string(data)
        return 0

    def _write_memory(self, memory: Any) -> int:
        if type(memory) is bytearray and not self._is_long(len(memory)):
            self._length(BIN, len(memory))
            return self.output.put_string(memory)
        span = memory if isinstance(memory, Span) else Span(memory)
        if self._is_long(length_of(span)):
            return self._write_part(memory)
        self._length(BIN, span.nbytes)
        self.output.put_span(span)
        return 0

    def _write_compound(self, value: Any, depth: int) -> int:
        if depth > MAX_WRITTEN_DEPTH:
            raise NeedsPickle(TOO_DEEP)
        kind = type(value)
        if kind is dict:
            self._write_dict(value, depth)
        elif kind is list:
            self._write_list(value, depth)
        elif kind is tuple:
            self._write_tuple(value, depth)
        elif kind is bytes:
            self._write_bytes(value)
        elif kind is set or kind is frozenset:
            self._write_set(value, depth)
        elif self.is_plain is not None and self.is_plain.get(kind):
            self._write_instance(value, depth)
        elif not self._write_known(value, depth):
            self._write_reduced(value, depth)
        return 0

    def _write_dict(self, mapping: dict[Any, Any], depth: int) -> int:
        count = len(mapping)
        self._count(FIXMAP, MAP, count)
        for key, item in mapping.items():
            self.write(key, depth)
            self.write(item, depth)
            count -= 1
        return _check_all_written(count)

    def _write_list(self, items: list[Any], depth: int) -> int:
        count = len(items)
        self._count(FIXLIST, LIST, count)
        for item in items:
            self.write(item, depth)
            count -= 1
        return _check_all_written(count)

    def _write_tuple(self, items: tuple[Any, ...], depth: int) -> int:
        self._marker(TUPLE, len(items))
        for item in items:
            self.write(item, depth)
        return 0

    def _write_set(self, items: Any, depth: int) -> int:
        count = len(items)
        self._marker(SET if type(items) is set else FROZENSET, count)
        for item in items:
            self.write(item, depth)
            count -= 1
        return _check_all_written(count)

    def _write_known(self, value: Any, depth: int) -> bool:
        """Write a value of one of the other types that need no pickle. Return whether it is one."""
        kind = type(value)
        if kind is ndarray:
            return self._write_array(value, depth)
        if kind is bytearray:
            self._marker(PART, 1)
            self._write_memory(value)
        elif kind is memoryview:
            self._marker(VIEW, 2)
            self.write(np.asarray(value), depth)
            self.write(value.readonly, depth)
        elif kind is complex:
            self._marker(COMPLEX, 2)
            self.output.put_float(FLOAT, value.real)
            self.output.put_float(FLOAT, value.imag)
        elif type(kind) is type and kind in SCALAR_TYPES:
            self._marker(SCALAR, 2)
            self._write_int(SCALAR_TYPES[kind])
            self._write_memory(value)
        elif type(kind) is DTypeMeta:
            try:
                description = _describe(value)
            except NeedsPickle:
                if self.allow_pickle:
                    return False
                raise
            self._marker(DTYPE, 1)
            self.write(description, depth)
        else:
            return False
        return True

    def _write_array(self, array: Any, depth: int) -> bool:
        dtype, shape = array.dtype, array.shape
        block = Span.__new__(Span)
        number = block.hold_numbers(array) if dtype.isbuiltin == 1 else -1
        if number < 0 and (dtype.hasobject or not dtype.itemsize):
            if not self.allow_pickle:
                raise NeedsPickle(f"an array of dtype {dtype}")
            return False
        fortran = number < 0 and array.flags.fnc
        self._marker(ARRAY, 3 + len(shape))
        self.write(dtype if number < 0 else number, depth)
        self.output.put(TRUE if fortran else FALSE, 0, 0)
        self._write_memory(memory_of(array, fortran) if number < 0 else block)
        for length in shape:
            self._write_int(length)
        return True

    def _write_reduced(self, value: Any, depth: int) -> int:
        """Write an object as pickle would."""
        kind = type(value)
        if PICKLE_IS_FASTER or not self.allow_pickle:
            raise NeedsPickle(f"a {kind.__module__}.{kind.__qualname__}")
        if not self.token:
            self.token = release_unless_polling()
        if kind is PickleBuffer:
            memory = value.raw()
            self._marker(BUFFER, 2)
            self.write(memory.readonly, depth)
            return self._write_memory(memory)
        if kind is type or kind is FunctionType:
            reduced = value.__qualname__
        elif kind in REDUCERS:
            self._forbid_unshared()
            reduced = REDUCERS[kind](value)
        elif isinstance(value, type):
            reduced = value.__qualname__
        elif kind.__name__ in GPU_CLASSES and (gpu := reduce_device_array(value)) != NotImplemented:
            reduced = gpu
        elif self._is_plain(value):
            return self._write_instance(value, depth)
        else:
            self._forbid_unshared()
            reduced = value.__reduce_ex__(5)
        if type(reduced) is str:
            module = getattr(value, "__module__", None)
            if type(module) is str and _find(modules.get(module), reduced) is value:
                self._marker(GLOBAL, 2)
                self._write_text(module)
                return self._write_text(reduced)
            reduced = pickle.loads, (pickle.dumps(value, 5),)  # which searches further, or raises
        if type(reduced) is not tuple:
            raise NeedsPickle("an unusual __reduce__")
        return self._write_call(value, reduced, depth)

    def _forbid_unshared(self) -> int:
        """An object's own code may make new references to them. Then only pickle keeps them one."""
        while self.unshared:
            self.memo.forbid(self.unshared.pop())
        return 0

    def _is_plain(self, value: Any) -> bool:
        kind = type(value)
        if self.is_plain is None:
            self.is_plain = {}
        if kind not in self.is_plain:
            self.is_plain[kind] = _is_plain_instance(value)
        return self.is_plain[kind]

    def _write_instance(self, value: Any, depth: int) -> int:
        """Write what ``object.__reduce_ex__`` would give, without the cost of asking it."""
        state = value.__dict__
        if "__getstate__" in state or "__reduce_ex__" in state:
            raise NeedsPickle("an instance with pickling methods of its own")
        self._marker(CALL, 3 if state else 2)
        self.write(type(value), depth)
        self.output.put(NIL, 0, 0)
        self.memo.finish(value)
        if type(state) is dict and state and not encoding.may_recur(state):
            self._write_dict(state, depth)  # not a level, since `_read_call` reads it itself
        elif state:
            self.write(state, depth)
        return 0

    def _write_call(self, value: Any, reduced: tuple[Any, ...], depth: int) -> int:
        count = len(reduced)
        if not (2 <= count <= 5 and callable(reduced[0]) and type(reduced[1]) is tuple):
            raise NeedsPickle("an unusual __reduce__")
        state = reduced[2] if count > 2 else None
        items = reduced[3] if count > 3 else None
        pairs = reduced[4] if count > 4 else None
        is_container = items is not None or pairs is not None
        self._marker(CALL, 5 if is_container else 2 if state is None else 3)
        if reduced[0] is NEW_OBJECT and len(reduced[1]) == 1:
            self.write(reduced[1][0], depth)
            self.output.put(NIL, 0, 0)
        else:
            self.write(None if reduced[0] is NEW_OBJECT else reduced[0], depth)
            self.write(reduced[1], depth)
        self.memo.finish(value)
        if is_container:
            self.write([] if items is None else list(items), depth)
            flat = []
            for key, item in () if pairs is None else pairs:
                flat.append(key)
                flat.append(item)
            self._count(FIXMAP, MAP, len(flat) // 2)
            for each in flat:
                self.write(each, depth)
        if is_container or state is not None:
            self.write(state, depth)
        return 0


class _Plain:
    """A class whose instances keep all in their ``__dict__``."""


PLAIN_CLASS = [
    (name, getattr(_Plain, name))
    for name in (
        *("__reduce_ex__", "__reduce__", "__getstate__", "__getattribute__", "__new__"),
        *("__basicsize__", "__itemsize__", "__dictoffset__", "__weakrefoffset__"),
    )
]
PICKLE_HOOKS = ["__getattr__", "__getnewargs__", "__getnewargs_ex__"]


def _is_plain_instance(value: Any) -> bool:
    """Whether pickle takes only the class and the ``__dict__`` from instances of its class."""
    kind: Any = type(value)
    for name, usual in PLAIN_CLASS:
        if getattr(kind, name) != usual:
            return False
    for name in PICKLE_HOOKS:
        if getattr(value, name, None) is not None:
            return False
    return value.__class__ is kind


def _check_all_written(count: int) -> int:
    if count:
        raise RuntimeError("a container changed size while it was being encoded")
    return 0


def _find(module: Any, name: str) -> Any:
    """What has this qualified name in ``module``, or UNBUILT."""
    if "." not in name:
        return getattr(module, name, UNBUILT) if module is not None else UNBUILT
    outer, _, inner = name.partition(".")
    found = _find(module, outer)
    return found if found is UNBUILT else _find(found, inner)


def _describe(dtype: Any) -> Any:
    """The plain argument from which `numpy.dtype` rebuilds exactly this type."""
    if not 0 <= dtype.num <= LAST_NUMPY_TYPE or dtype.metadata is not None:
        raise NeedsPickle(f"a dtype {dtype} that has metadata or is not numpy's own")
    names = dtype.names
    if names is None and dtype.subdtype is None:
        # The character tells long from long long, which `str` does not.
        return dtype.char if dtype.isbuiltin == 1 and dtype.num in NUMBERS else dtype.str
    if dtype.type is not np.void:  # a union, or np.record
        raise NeedsPickle(f"an array of dtype {dtype}")
    if names is None:
        return _describe(dtype.base), dtype.shape
    fields, formats, offsets = dtype.fields, [], []
    for name in names:
        field = fields[name]
        if len(field) > 2 or type(name) is not str:
            raise NeedsPickle("a record with titles, or with names that are not plain str")
        formats.append(_describe(field[0]))
        offsets.append(field[1])
    return {
        "names": list(names),
        "formats": formats,
        "offsets": offsets,
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


class MarkerDecoder:
    """Reads one object at a time. It allocates only for bytes that it has read."""

    def __init__(self) -> None:
        self.input = Input()
        self.shared: list[Any] = []
        self.parts: list[Any] | None = None
        self.depths: dict[int, int] | None = None
        self.allow_pickle = False
        self.token = 0
        """As in `MarkerEncoder`. Every object that has code begins with a class or a function."""

    def run(self, stream: Span, parts: list[Any] | None, allow_pickle: bool) -> Any:
        """The object in ``stream``. It refers to ``parts``, and never to ``stream``."""
        self.input.open(stream)
        self.parts, self.allow_pickle = parts, allow_pickle
        try:
            value = self.read(0)
            if self.input.remaining:
                raise ValueError(f"{self.input.remaining} bytes follow its end")
            return value
        finally:
            if self.token:
                token, self.token = self.token, 0
                reacquire(token)
            self.input.close()
            self.parts = self.depths = None
            if self.shared:
                del self.shared[:]

    def read(self, depth: int) -> Any:
        """Read any value, which is inside ``depth`` others."""
        code = self.input.unsigned(1)
        if code < FIXMAP:
            return code
        if code < FIXSTR:
            return self._read_nested(code, depth + 1)
        if code < NIL:
            return self.input.take_utf8(code - FIXSTR)
        if code == FLOAT:
            return self.input.take_float()
        if code == FIXEXT:
            return self._referred(self.input.unsigned(2) ^ REFERENCE << 8, 8)
        if code <= TRUE and code != NIL + 1:
            return None if code == NIL else code == TRUE
        if code == UINT + 1:
            return self.input.signed(2) & 0xFFFF
        if INT <= code < FIXEXT:
            return self.input.signed(1 << (code - INT))
        if code >= LIST:
            return code - 256 if code >= NEGATIVE else self._read_nested(code, depth + 1)
        return self._read_rare(code)

    def _read_rare(self, code: int) -> Any:
        if UINT <= code < INT:
            return self.input.unsigned(1 << (code - UINT))
        if STR <= code < LIST:
            return self.input.take_utf8(self.input.unsigned(1 << (code - STR)))
        if BIN <= code < EXT:
            return self.input.take_bytes(self.input.unsigned(1 << (code - BIN)))
        if FIXEXT < code <= FIXEXT + 2 and self.input.signed(1) == REFERENCE:
            return self._referred(self.input.unsigned(1 << (code - FIXEXT)), 32)
        if not EXT <= code <= EXT + 2:
            raise ValueError(f"no value starts with the byte {code:#x}")
        nbytes = self.input.unsigned(1 << (code - EXT))
        kind = self.input.unsigned(1)
        if kind == BIG_INT:
            return self.input.take_big_int(nbytes)
        return self.input.take_text(nbytes, kind - TEXT)

    def _referred(self, number: int, bits: int) -> Any:
        value = UNBUILT if number >> bits else self.shared[number]
        if value is UNBUILT:
            raise ValueError("it has a bad reference, or a cycle while allow_pickle is False")
        return value

    def _read_nested(self, code: int, depth: int) -> Any:
        """Read a list or a map, which starts with ``code``."""
        if depth > MAX_DEPTH:
            raise ValueError(f"it has more than {MAX_DEPTH} levels")
        number = -1
        if code == FIXLIST + 2 and self.input.peek(3) == EXT << 16 | SHARED:
            self.input.unsigned(3)
            code = self.input.peek(1)
            if not (FIXMAP <= code < FIXSTR or LIST <= code < NEGATIVE):
                value: Any = self.read(depth)
                self.shared.append(value)
                return value
            self.input.unsigned(1)
            number = len(self.shared)
            self.shared.append(UNBUILT)
        count = self._count(code)
        if _is_map(code):
            value = self._read_dict(count, number, depth)
        elif count == 0 or self.input.peek(2) != EXT << 8:
            value = self._read_list(count, number, depth)
        else:
            marker = self.input.signed(3) & 0xFF
            if marker == TUPLE:
                value = self._read_tuple(count - 1, depth)
            elif marker == CALL:
                value = self._read_call(count - 1, number, depth)
            else:
                value = self._read_marked(marker, count - 1, number, depth)
        if number >= 0:
            self.shared[number] = value
            if type(value) is tuple and not self.allow_pickle:
                self._check_tuple(value)
        return value

    def _count(self, code: int) -> int:
        return code & 15 if code < FIXSTR else self.input.unsigned(2 << (code & 1))

    def _share_early(self, number: int, value: Any) -> int:
        """Let what is inside ``value`` refer to it."""
        if number >= 0 and self.allow_pickle:
            self.shared[number] = value
        return 0

    def _read_dict(self, count: int, number: int, depth: int) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        self._share_early(number, mapping)
        for _ in range(count):
            key = self.read(depth)
            mapping[key] = self.read(depth)
        return mapping

    def _read_list(self, count: int, number: int, depth: int) -> list[Any]:
        items: list[Any] = []
        self._share_early(number, items)
        for _ in range(count):
            items.append(self.read(depth))
        return items

    def _read_tuple(self, count: int, depth: int) -> tuple[Any, ...]:
        if count == 1:
            return (self.read(depth),)
        if count == 2:
            return self.read(depth), self.read(depth)
        if count == 3:
            return self.read(depth), self.read(depth), self.read(depth)
        items = []
        for _ in range(count):
            items.append(self.read(depth))
        return tuple(items)

    def _check_tuple(self, value: tuple[Any, ...]) -> int:
        """Hashing a tuple recurses in C, and references could nest one to any depth."""
        if self.depths is None:
            self.depths = {}
        self.depths[id(value)] = self._tuple_depth(value)
        return 0

    def _tuple_depth(self, value: tuple[Any, ...]) -> int:
        assert self.depths is not None
        depth = 0
        for item in value:
            if type(item) is tuple:
                depth = max(depth, self.depths.get(id(item)) or self._tuple_depth(item))
        if depth >= MAX_DEPTH:
            raise ValueError(f"its tuples have more than {MAX_DEPTH} levels")
        return depth + 1

    def _read_memory(self) -> Any:
        code = self.input.peek(1)
        if BIN <= code < EXT:
            self.input.unsigned(1)
            return self.input.take_bytearray(self.input.unsigned(1 << (code - BIN)))
        index = self.read(MAX_DEPTH)
        if self.parts is None or not 0 < index < len(self.parts):
            raise ValueError("it refers to a part that it does not have")
        return self.parts[index]

    def _read_marked(self, marker: int, count: int, number: int, depth: int) -> Any:
        if SET <= marker <= FROZENSET:
            items: set[Any] = set()
            self._share_early(number if marker == SET else -1, items)
            for _ in range(count):
                items.add(self.read(depth))
            return items if marker == SET else frozenset(items)
        if marker == ARRAY and count >= 3:
            dtype, fortran, memory = self.read(depth), self.read(depth), self._read_memory()
            return _restore_array(dtype, self._read_tuple(count - 3, depth), fortran, memory)
        if marker == PART and count == 1:
            return self._read_memory()
        if marker == SCALAR and count == 2:
            dtype = NUMBERS[self.read(depth)]
            return np.frombuffer(self._read_memory(), dtype)[0]
        if marker == VIEW and count == 2:
            return framing.view_of(self.read(depth), self.read(depth))
        if marker == COMPLEX and count == 2:
            return complex(self.read(depth), self.read(depth))
        if marker == DTYPE and count == 1:
            return np.dtype(self.read(depth))
        if count != 2 or (marker != GLOBAL and marker != BUFFER):
            raise ValueError(f"it has no type with marker {marker} and {count} values")
        if not self.allow_pickle:
            raise TypeError(framing.REFUSED)
        if marker == GLOBAL:
            if not self.token:
                self.token = release_unless_polling()
            return _load_global(self.read(depth), self.read(depth))
        readonly, memory = self.read(depth), self._read_memory()
        return memoryview(memory).toreadonly() if readonly else memory

    def _read_call(self, count: int, number: int, depth: int) -> Any:
        if not self.allow_pickle:
            raise TypeError(framing.REFUSED)
        function, arguments = self.read(depth), self.read(depth)
        if arguments is None:
            value = function.__new__(function)
        else:
            value = (arguments[0].__new__ if function is None else function)(*arguments)
        self._share_early(number, value)
        if count > 3:
            _add_items(value, self.read(depth))
            for _ in range(self._count(self.input.unsigned(1))):
                key = self.read(depth)
                value[key] = self.read(depth)
        if count < 3:
            return value
        if not _is_map(self.input.peek(1)) or getattr(value, "__setstate__", None) is not None:
            _set_state(value, self.read(depth))
            return value
        # The usual state, which need not be built as a dict first.
        count = self._count(self.input.unsigned(1))
        attributes = value.__dict__ if count else {}
        for _ in range(count):
            key = self.read(depth)
            name = encoding.interned(key)
            if name is not key and self.shared and self.shared[-1] is key:
                self.shared[-1] = name
            attributes[name] = self.read(depth)
        return value


def _is_map(code: int) -> bool:
    return FIXMAP <= code < FIXLIST or MAP <= code < NEGATIVE


def _restore_array(dtype: Any, shape: tuple[Any, ...], fortran: Any, memory: Any) -> Any:
    if type(dtype) is int:
        array = ndarray(shape, NUMBERS[dtype], memory)
        if array.nbytes != len(memory):
            raise ValueError(f"an array of {array.nbytes} bytes has {len(memory)}")
        return array
    # frombuffer refuses dtypes with objects, which a peer could otherwise use to forge pointers.
    flat = np.frombuffer(memory, dtype)
    return flat.reshape(shape, order="F") if fortran else flat.reshape(shape)


def _load_global(module_name: str, name: str) -> Any:
    found = _find(modules.get(module_name), name)
    if found is UNBUILT:
        module = import_module(module_name)
        found = _find(module, name)
        if found is UNBUILT:
            raise AttributeError(f"Can't get attribute {name!r} on {module!r}")
    return found


def _add_items(container: Any, items: Any) -> int:
    if items and hasattr(container, "extend"):
        container.extend(items)
    else:
        for item in items:
            container.append(item)
    return 0


def _set_state(value: Any, state: Any) -> int:
    if state is None:
        return 0
    set_state = getattr(value, "__setstate__", None)
    if set_state is not None:
        set_state(state)
        return 0
    slots = None
    if isinstance(state, tuple) and len(state) == 2:
        state, slots = state
    if state:
        attributes = value.__dict__
        for name, item in state.items():
            attributes[encoding.interned(name)] = item
    if slots is not None:
        for name, item in slots.items():
            setattr(value, name, item)
    return 0
