"""Objects as msgpack, in which a list that starts with a marker stands for another type.

Reading it runs no code that the sender chose. A value that occurs more than once may be written
once, behind ``SHARED``, and later as a reference: its number among the shared values.
"""

from collections.abc import Callable
from operator import attrgetter
from sys import getrefcount
from typing import Any

import msgpack
import numpy as np
from msgpack import unpackb
from numpy import ndarray

from aiompi.leaf.memory import Span
from aiompi.serialization.framing import JOIN_LIMIT, memory_of

MAX_DEPTH = 200
TOO_DEEP = f"a cycle, or more than {MAX_DEPTH} levels of nesting"
MAX_TUPLE_DEPTH = 1024
"""Hashing a tuple recurses in C, and references could nest one deeper than msgpack allows."""
LONG_STRING = JOIN_LIMIT
SHORT_STRING = 3
"""Up to here a string is no longer than a reference to it."""
REPEATS_ALLOWED = 1024
"""Any message may repeat this many bytes without using references."""
ITEM_COST, FLOAT_COST = 2, 7
"""The bytes of most items in a pickle, at the least, and what a float adds to that."""
NUMBER_COST = 16
"""About the bytes of a marked number."""

TUPLE, SET, FROZENSET, COMPLEX, BIG_INT, PART, ARRAY, SCALAR, SHARED = [
    msgpack.ExtType(code, b"") for code in range(9)
]
REFERENCE = 9
COLLECTIONS: dict[type, Any] = {tuple: TUPLE, set: SET, frozenset: FROZENSET}
NUMBERS = {code: np.dtype(code) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
EMPTY_TUPLE = ()
"""There is only one, so it may appear in any number of places."""
NUMPY_SCALARS = (np.number, np.bool_)


def _count_references(items: list[Any]) -> int:
    for item in items:
        count = getrefcount(item)
    return count


UNSHARED = _count_references([object()])
"""The reference count, in a loop, of an item that only one container has. It can't recur."""


class NeedsPickle(Exception):
    """The object holds something that only pickle carries."""


class MarkerEncoder:
    """Rewrites one object into plain types and markers, and collects its other parts.

    A value that is plain throughout is returned itself. The first pass notes what is repeated;
    if that matters, a second pass writes references.
    """

    def __init__(self, allow_pickle: bool) -> None:
        self.allow_pickle = allow_pickle
        self.parts: list[Any] = [None]
        """The first is for the stream."""
        self.seen: set[Any] = set()
        self.repeated: set[Any] | None = None
        self.references: dict[Any, Any] | None = None
        """In the second pass: those to the shared values that have been written."""
        self.distinct_bytes = self.repeated_bytes = 0
        self.must_share = False
        self.records: dict[int, Marked] | None = None

    def run(self, value: Any) -> Any:
        """What msgpack is to pack in place of ``value``."""
        try:
            marked = self.mark(value, 0)
            if self.must_share or self.repeated_bytes > 2 * self.distinct_bytes + REPEATS_ALLOWED:
                self.parts, self.references = [None], {}
                return self.mark(value, 0)
        except RecursionError:  # uncompiled, each level takes several frames
            raise NeedsPickle(TOO_DEEP) from None
        return marked

    def mark(self, value: Any, depth: int) -> Any:
        """One value of the object."""
        kind = type(value)
        if kind is str:
            if self._may_repeat(value):
                return value
        elif kind is bool or value is None:
            return value
        elif kind is float:
            self.distinct_bytes += FLOAT_COST
            return value
        elif kind is int:
            if value.bit_length() < 64:
                return value
            return [BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
        if getrefcount(value) <= UNSHARED:
            return self._rewrite(value, depth)
        return self._mark_shared(value, depth)

    def _may_repeat(self, text: str) -> bool:
        """Count a string as a repeat, without looking it up, while repeats are under the limit."""
        length = len(text)
        if length <= SHORT_STRING:
            return True
        room = 2 * self.distinct_bytes - self.repeated_bytes
        if length > room or self.references is not None or not text.isascii():
            return False
        self.repeated_bytes += length
        return True

    def _mark_shared(self, value: Any, depth: int) -> Any:
        """A value that may occur more than once."""
        # A str caches its hash, so it is a faster key than its id.
        key = value if type(value) is str and len(value) < LONG_STRING else id(value)
        if self.references is not None:
            return self._mark_once(key, value, depth)
        if key in self.seen:
            return self._repeat(key, value, depth)
        self.seen.add(key)
        return self._rewrite(value, depth)

    def _repeat(self, key: Any, value: Any, depth: int) -> Any:
        """In the first pass: a value that has occurred before."""
        kind = type(value)
        if value is EMPTY_TUPLE:
            return [TUPLE]
        if self.repeated is None:
            self.repeated = set()
        self.repeated.add(key)
        if kind is str:
            self.repeated_bytes += len(value) if value.isascii() else 3 * len(value)
            return value
        if kind is bytes and len(value) < LONG_STRING:
            self.repeated_bytes += len(value)
            return value
        if kind is complex or isinstance(value, NUMPY_SCALARS):
            self.repeated_bytes += NUMBER_COST
            return self._rewrite(value, depth)
        if self.allow_pickle and kind is not bytes and kind is not Marked:
            raise NeedsPickle("one object in two places")
        self.must_share = True
        return None

    def _mark_once(self, key: Any, value: Any, depth: int) -> Any:
        """In the second pass: a value, or a reference to it."""
        assert self.references is not None
        assert self.repeated is not None
        if key not in self.repeated:
            return self._rewrite(value, depth)
        if key in self.references:
            return self.references[key]
        marked = self._rewrite(value, depth)
        number = len(self.references)
        digits = number.to_bytes(1 if number < 1 << 8 else 2 if number < 1 << 16 else 4)
        self.references[key] = msgpack.ExtType(REFERENCE, digits)
        return [SHARED, marked]

    def _rewrite(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self.distinct_bytes += len(value)
            return value
        if depth > MAX_DEPTH:
            raise NeedsPickle(TOO_DEEP)
        if kind is dict:
            return self._mark_dict(value, depth + 1)
        if kind is ndarray:
            return self._mark_array(value, depth + 1)
        if kind is list:
            return self._mark_list(value, depth + 1)
        if kind in COLLECTIONS:
            return self._mark_collection(value, depth + 1)
        if kind is bytes and len(value) < LONG_STRING:
            self.distinct_bytes += len(value)
            return value
        if kind is bytes or kind is bytearray:
            return [PART, self._add(value)]
        if kind is complex:
            return [COMPLEX, value.real, value.imag]
        if isinstance(value, NUMPY_SCALARS) and kind is value.dtype.type:
            return [SCALAR, _code(value.dtype), value.tobytes()]
        if kind is Marked:
            return value.marked
        raise NeedsPickle(f"a {kind.__module__}.{kind.__qualname__}")

    def _mark_list(self, items: list[Any], depth: int) -> list[Any]:
        self.distinct_bytes += ITEM_COST * len(items)
        marked = items
        for index, item in enumerate(items):
            plain = self.mark(item, depth)
            if plain is not item:
                if marked is items:
                    marked = items.copy()
                marked[index] = plain
        return marked

    def _mark_collection(self, items: Any, depth: int) -> list[Any]:
        self.distinct_bytes += ITEM_COST * len(items)
        marked = [COLLECTIONS[type(items)]]
        for item in items:
            marked.append(self.mark(item, depth))
        return marked

    def _mark_dict(self, mapping: dict[Any, Any], depth: int) -> Any:
        self.distinct_bytes += 2 * ITEM_COST * len(mapping)
        marked = mapping
        unchanged = 0
        for key, item in mapping.items():
            plain_key = self.mark(key, depth)
            plain = self.mark(item, depth)
            if marked is mapping:
                if plain_key is key and plain is item:
                    unchanged += 1
                    continue
                marked = _first_items(mapping, unchanged)
            marked[Marked(plain_key) if type(plain_key) is list else plain_key] = plain
        return marked

    def _mark_array(self, array: Any, depth: int) -> Any:
        dtype = array.dtype
        block = Span.__new__(Span)
        if dtype.isbuiltin == 1 and block.hold_block(array) >= 0:
            return [ARRAY, dtype.char, False, self._add(block), *array.shape]
        if dtype.hasobject or not dtype.itemsize:
            raise NeedsPickle(f"an array of dtype {dtype}")
        code = self._mark_dtype(dtype, depth)
        fortran = array.flags.fnc
        return [ARRAY, code, fortran, self._add(memory_of(array, fortran)), *array.shape]

    def _mark_dtype(self, dtype: Any, depth: int) -> Any:
        """A record's description is long, so arrays of one record type share it."""
        if dtype.names is None:
            return _describe(dtype)
        if self.records is None:
            self.records = {}
        if id(dtype) not in self.records:
            self.records[id(dtype)] = Marked(_describe(dtype))
        return self._mark_shared(self.records[id(dtype)], depth)

    def _add(self, part: Any) -> int:
        self.parts.append(part)
        return len(self.parts) - 1


class Marked:
    """A value that is marked already, and hashable: a dict's key, or a record's description."""

    def __init__(self, marked: Any) -> None:
        self.marked = marked


def _first_items(mapping: dict[Any, Any], count: int) -> dict[Any, Any]:
    first: dict[Any, Any] = {}
    for key, item in mapping.items():
        if len(first) == count:
            break
        first[key] = item
    return first


def _code(dtype: np.dtype[Any]) -> str:
    # The character tells long from long long, which `str` does not.
    return dtype.char if dtype.isbuiltin == 1 else dtype.str


def _describe(dtype: Any) -> Any:
    """The marked argument from which `numpy.dtype` rebuilds exactly this type."""
    if dtype.isbuiltin == 2 or dtype.metadata is not None:
        raise NeedsPickle(f"a dtype {dtype} that has metadata or is not numpy's own")
    if dtype.names is None and dtype.subdtype is None:
        return _code(dtype)
    if dtype.type is not np.void:  # a union, or np.record
        raise NeedsPickle(f"an array of dtype {dtype}")
    if dtype.names is None:
        return [TUPLE, _describe(dtype.base), [TUPLE, *dtype.shape]]
    fields = [dtype.fields[name] for name in dtype.names]
    if any(len(field) > 2 for field in fields) or any(type(n) is not str for n in dtype.names):
        raise NeedsPickle("a record with titles, or with names that are not plain str")
    return {
        "names": list(dtype.names),
        "formats": [_describe(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def new_packer(errors: str | None = None) -> Callable[[Any], bytes]:
    """A function that packs a plain or marked object. ``errors`` is as for `str.encode`."""
    return msgpack.Packer(
        default=attrgetter("marked"), strict_types=True, unicode_errors=errors
    ).pack


class MarkerCode:
    """The decoded form of a marker."""


CODES = [MarkerCode() for _ in range(REFERENCE)]
IS_TUPLE, IS_SET, IS_FROZENSET, IS_COMPLEX, IS_BIG_INT, IS_PART, IS_ARRAY, IS_SCALAR = CODES[:-1]


class MarkerDecoder:
    """Rebuilds one object from the parts of its message."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts
        self.shared: list[Any] = []
        self.depths: dict[int, int] = {}

    def read(self) -> Any:
        """The object, whose arrays use the parts' memory."""
        return unpackb(
            self.parts[0],
            list_hook=self.on_list,
            ext_hook=self.on_marker,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )

    def on_marker(self, code: int, data: bytes) -> Any:
        return self.shared[int.from_bytes(data)] if code == REFERENCE else CODES[code]

    def on_list(self, items: list[Any]) -> Any:
        code = items[0] if items else None
        if type(code) is not MarkerCode:
            return items
        del items[0]
        if code is IS_TUPLE:
            return tuple(items)
        if code is IS_ARRAY:
            return _restore_array(items[0], items[3:], items[1], self.parts[items[2]])
        if code is IS_SET:
            return set(items)
        if code is IS_FROZENSET:
            return frozenset(items)
        if code is IS_COMPLEX:
            return complex(items[0], items[1])
        if code is IS_BIG_INT:
            return int.from_bytes(items[0], signed=True)
        if code is IS_PART:
            return self.parts[items[0]]
        if code is IS_SCALAR:
            return np.frombuffer(items[1], items[0])[0]
        self.shared.append(items[0])
        self.depths[id(items[0])] = self._tuple_depth(items[0])
        return items[0]

    def _tuple_depth(self, value: Any) -> int:
        if type(value) is not tuple or id(value) in self.depths:
            return self.depths.get(id(value), 0)
        depth = 1 + max(map(self._tuple_depth, value), default=0)
        if depth > MAX_TUPLE_DEPTH:
            raise ValueError(f"its tuples have more than {MAX_TUPLE_DEPTH} levels")
        return depth


def _restore_array(code: Any, shape: list[int], fortran: bool, part: Any) -> Any:
    if type(code) is str and code in NUMBERS and not fortran:
        array = ndarray(shape, NUMBERS[code], part)
        if array.nbytes != len(part):
            raise ValueError(f"an array of {array.nbytes} bytes has {len(part)}")
        return array
    # frombuffer refuses dtypes with objects, which a peer could otherwise use to forge pointers.
    flat = np.frombuffer(part, np.dtype(code))
    return flat.reshape(shape, order="F") if fortran else flat.reshape(shape)
