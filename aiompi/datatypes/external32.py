"""MPI's portable representation: big-endian, without padding, and with sizes of its own.

Data pass through in batches, each a table of bytes with a row for a record and columns for a field.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import Array, element_name, word_of
from aiompi.datatypes.typemap import Signature
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf.memory import Span

BATCH = 256 * 1024
LONGEST_ROW = 4096
QUAD_BIAS, QUAD_INFINITE, QUAD_UPPER_BITS = 16383, 0x7FFF, 48
"""IEEE quad: a sign, 15 bits of exponent, and 48 + 64 bits of fraction."""


def encode(signature: Signature, source: Buffer, target: Buffer) -> None:
    """Write the packed items in ``source`` as external32, or refuse them before writing any."""
    if signature.external_size < signature.size:
        for _ in _converted(signature, source, True):
            pass
    _write(_converted(signature, source, True), target)


def decode(signature: Signature, source: Buffer, target: Buffer) -> None:
    """The reverse of `encode`."""
    _write(_converted(signature, source, False), target)


def _write(tables: Iterator[Array], target: Buffer) -> None:
    position = 0
    for table in tables:
        target.write(position, Span(table), 0, table.size)
        position += table.size


def _converted(signature: Signature, source: Buffer, encoding: bool) -> Iterator[Array]:
    def width(part: Signature) -> int:
        return part.size if encoding else part.external_size

    convert: Callable[[Signature, Array], Array] = _encoded if encoding else _decoded
    position = 0
    for row, count in signature.runs(source.size // max(1, width(signature)), LONGEST_ROW):
        while count:
            rows = min(count, max(1, BATCH // row.size))
            table = np.empty((rows, width(row)), np.uint8)
            source.read_into(position, Span(table), 0, table.size)
            position, count = position + table.size, count - rows
            fields, start = [], 0
            for field, repeats in _fields(row):
                stop = start + repeats * width(field)
                values = convert(field, np.ascontiguousarray(table[:, start:stop]).reshape(-1))
                fields.append(values.view(np.uint8).reshape(rows, -1))
                start = stop
            yield np.concatenate(fields, axis=1)


@lru_cache(maxsize=16)
def _fields(row: Signature) -> list[tuple[Signature, int]]:
    return list(row.runs(1))


def _numbers(basic: Signature) -> tuple[np.dtype[np.integer], np.dtype[np.integer]]:
    """Integers that carry the type's words, here and in external32."""
    word, kind = word_of(basic.element), "i" if basic.dtype.kind == "i" else "u"
    outside = word * basic.external_size // basic.size
    return np.dtype(f"={kind}{word}"), np.dtype(f">{kind}{outside}")


def _encoded(basic: Signature, data: Array) -> Array:
    if basic.dtype.char in "gG":
        return _to_quad(data.view(np.longdouble))
    inside, outside = _numbers(basic)
    values = data.view(inside)
    result = values.astype(outside)
    if outside.itemsize < inside.itemsize and not np.array_equal(result, values):
        raise ArgumentValueError(
            f"the value {values[result != values][0]} of {element_name(basic.element)} is too wide "
            f"for the {outside.itemsize} bytes that external32 gives its type; use a fixed-width "
            "type such as INT64_T",
            ErrorClass.CONVERSION,
        )
    return result


def _decoded(basic: Signature, data: Array) -> Array:
    if basic.dtype.char in "gG":
        return _from_quad(data.view(">u8").reshape(-1, 2))
    inside, outside = _numbers(basic)
    return data.view(outside).astype(inside)


@np.errstate(all="ignore")
def _to_quad(values: Array) -> Array:
    """By arithmetic, so that it makes no difference what a long double is here."""
    finite = np.isfinite(values)
    fraction, exponent = np.frexp(np.where(finite, abs(values), 0))
    biased = np.where(fraction == 0, 0, exponent + QUAD_BIAS - 1)
    # A smaller shift for a subnormal.
    scaled = np.ldexp(fraction, QUAD_UPPER_BITS + np.minimum(biased, 1))
    upper = np.floor(scaled)
    biased = np.where(finite, np.maximum(biased, 0), QUAD_INFINITE)
    quads = np.empty((len(values), 2), ">u8")
    quads[:, 0] = (
        (np.signbit(values).astype("u8") << 15 | biased.astype("u8")) << QUAD_UPPER_BITS
        | upper.astype("u8") % (1 << QUAD_UPPER_BITS)
        | np.isnan(values).astype("u8") << QUAD_UPPER_BITS - 1
    )
    quads[:, 1] = np.ldexp(scaled - upper, 64).astype("u8")
    return quads


@np.errstate(all="ignore")
def _from_quad(quads: Array) -> Array:
    top, upper = np.divmod(quads[:, 0], 1 << QUAD_UPPER_BITS)
    biased = (top & QUAD_INFINITE).astype("i4")
    fraction = upper.astype("g") + np.ldexp(quads[:, 1].astype("g"), -64)
    whole = (upper | (biased > 0).astype("u8") << QUAD_UPPER_BITS).astype("g")
    whole += np.ldexp(quads[:, 1].astype("g"), -64)
    values = np.ldexp(whole, np.maximum(biased, 1) - QUAD_BIAS - QUAD_UPPER_BITS)
    values = np.where(biased == QUAD_INFINITE, np.where(fraction == 0, np.inf, np.nan), values)
    # Into zeros, so that no uninitialized bytes get into a long double's padding.
    result: Array = np.copysign(values, np.where(top >> 15, -1, 1), out=np.zeros(len(top), "g"))
    return result
