"""The layout of the message for an object that is more than its msgpack stream.

It is a prefix word, a word for each part with its length and kind, and the parts, each aligned. The
first part is a stream, in msgpack or pickle. The others are the long arrays and strings that
the stream refers to, which are sent from the object's own memory. With a serializer that the user
chose, the stream is empty and the second part is its output.
"""

import struct
from collections.abc import Generator
from typing import Any

import numpy as np

from aiompi.datatypes.buffers import NOTHING, Buffer, BufferChain, length_of, over
from aiompi.datatypes.dataloop_builder import array_dataloop, run
from aiompi.datatypes.elements import OBJECT
from aiompi.leaf import encoding
from aiompi.leaf.encoding import StringBuilder
from aiompi.leaf.memory import Span

FRAMED = 0xC1
"""The one byte that msgpack never starts with."""
MARKED, PICKLED, CUSTOM = 1, 2, 3
"""The formats of the stream. The last is that of a serializer that the user chose."""
REFUSED = "it is a pickle, and allow_pickle is False"
MEMORY, BYTES, BYTEARRAY, TEXT = 0, 1, 2, 3
"""What a part arrives as: memory for an array, or that type. A ``str`` is TEXT plus its width."""
KINDS: dict[type, int] = {bytes: BYTES, bytearray: BYTEARRAY}
KIND_BITS, KIND_MASK = 3, 7
WORD = 8
PREFIX = struct.Struct("=BBxxI")
pack_prefix, unpack_prefix = PREFIX.pack, PREFIX.unpack
ALIGNMENT = 16
ALIGNMENT_MASK = ALIGNMENT - 1
JOIN_LIMIT = 32 * 1024
"""Parts shorter than this are copied together, which costs less than sending them one by one."""
JOINED_MESSAGE = 64 * 1024
SLACK = 128
"""An array may keep alive twice its size and this much more, which is less than its own header."""
PADDING = Span(bytes(ALIGNMENT))


def memory_of(array: Any, fortran: bool) -> Any:
    """The part that has an array's elements in C or Fortran order.

    A long strided array is packed in slices, as it is sent.
    """
    ordered = array.T if fortran else array
    if ordered.flags.c_contiguous or ordered.nbytes <= JOINED_MESSAGE:
        return ordered.ravel().view(np.uint8).data
    memory = Span.__new__(Span)
    origin = memory.hold_extent(ordered)
    item = run(0, array.itemsize)
    return over(memory, origin, array_dataloop(item, ordered.shape, ordered.strides), OBJECT)


def view_of(array: Any, readonly: bool) -> memoryview:
    """The ``memoryview`` that has travelled as ``array``."""
    return memoryview(array).toreadonly() if readonly else memoryview(array)


def frame(form: int, parts: list[Any]) -> Buffer:
    """The message of a stream and its other parts, each a span, a ``str`` or contiguous memory."""
    head = Span.__new__(Span)
    head.allocate(WORD + WORD * len(parts))
    head.write(0, _span_of(pack_prefix(FRAMED, form, len(parts))), 0, WORD)
    spans, total = [head], head.nbytes
    for index, part in enumerate(parts):
        if type(part) is str:
            span, kind = encoding.span_of_text(part), TEXT + encoding.string_width(part)
        else:
            span = part if isinstance(part, Span) else _span_of(part)
            kind = KINDS.get(type(part), MEMORY)
        spans.append(span)
        head.set_word(WORD + WORD * index, length_of(span) << KIND_BITS | kind)
        total += _padding(total) + length_of(span)
    if total <= JOINED_MESSAGE:
        return _join(spans, 0)
    links: list[Span] = []
    short, start, end, borrowed = [head], 0, head.nbytes, False
    for index, span in enumerate(spans[1:]):
        end += _padding(end) + length_of(span)
        if length_of(span) < JOIN_LIMIT:
            short.append(span)
            continue
        links += [_join([*short, NOTHING], start), span]  # the empty part brings the padding
        short, start = [], end
        borrowed = borrowed or (index > 0 and type(parts[index]) not in (bytes, str))
    if not links:
        return _join(short, 0)
    links.append(_join(short, start))
    return BufferChain([span for span in links if length_of(span)], OBJECT, borrowed)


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
    # So that this rank, if it decodes the message, copies the arrays.
    joined.freeze()
    joined.size, joined.element = joined.nbytes, OBJECT
    return joined


def split(payload: Span, copies: list[tuple[int, int]] | None) -> list[Any]:
    """The parts of a message. An array's part is a view only if it is at least half of the message.

    The others are copied, as all are from a read-only ``payload``. If ``copies`` is a list, that
    is left to the caller: it gets the index and kind of each.
    """
    if isinstance(payload, PartCollector):
        return payload.finish(copies)
    count = unpack_prefix(payload.read(0, WORD))[2]
    position = WORD + WORD * count
    parts: list[Any] = []
    for index in range(count):
        word = payload.word(WORD + WORD * index)
        length, kind = word >> KIND_BITS, word & KIND_MASK
        position += _padding(position)
        part: Any = payload.view(position, length)
        position += length
        if index and (kind != MEMORY or payload.readonly or 2 * length + SLACK < payload.nbytes):
            if copies is None:
                part = _copy(part, kind)
            else:
                copies.append((index, kind))
        parts.append(part)
    if position != payload.nbytes:
        raise ValueError(f"its parts take {position} bytes of {payload.nbytes}")
    return parts


class PartCollector(Span):
    """Takes a long message in order, and writes each part straight into the object that it becomes.

    So `split` has only text left to copy. The span itself holds the prefix and the table of parts.
    """

    def __init__(self, head: bytes, table: list[tuple[int, int, int]]) -> None:
        self.hold(head)
        self.table = table
        """The position, length and kind of each part."""
        self.parts: list[Any] = []
        """Made by `write`, when the memory that the collector replaces has been freed."""
        self.current = 0

    def write(self, offset: int, source: Span, source_offset: int, nbytes: int) -> Any:
        end = offset + nbytes
        while self.current < len(self.table):
            position, length, kind = self.table[self.current]
            if len(self.parts) == self.current:
                self.parts.append(_room_for(length, kind))
            start, stop = max(offset, position), min(end, position + length)
            if start < stop:
                piece = source.view(source_offset + start - offset, stop - start)
                if kind == BYTES:
                    self.parts[self.current].write(piece)
                elif kind == BYTEARRAY:  # made at its full length, it would be cleared in one step
                    self.parts[self.current] += piece
                else:
                    self.parts[self.current][start - position : stop - position] = piece
            if end < position + length:
                break
            if kind == BYTES:
                self.parts[self.current] = self.parts[self.current].finish()
            self.current += 1
        return 0  # compiled, the method that this overrides returns an int

    def finish(self, copies: list[tuple[int, int]] | None) -> list[Any]:
        """As `split`."""
        parts = list(self.parts)
        for index, (_, _, kind) in enumerate(self.table):
            if kind >= TEXT and copies is None:
                parts[index] = _copy(parts[index], kind)
            elif kind >= TEXT and copies is not None:
                copies.append((index, kind))
        return parts

    def joined(self) -> Span:
        """The message as it was sent."""
        return _join([self, *[_span_of(part) for part in self.parts]], 0)


def _room_for(nbytes: int, kind: int) -> Any:
    if kind == BYTES:
        return _builder(nbytes, kind)
    return bytearray() if kind == BYTEARRAY else np.empty(nbytes, np.uint8).data


def collector_for(start: memoryview, size: int) -> PartCollector | None:
    """A collector for the message of ``size`` bytes that has this ``start``, if it saves copying.

    A malformed message gets none, and decoding reports it.
    """
    if len(start) < WORD or start[0] != FRAMED:
        return None
    position = head_size = WORD + WORD * unpack_prefix(start[:WORD])[2]
    if head_size > len(start):
        return None
    head = bytes(start[:head_size])
    table: list[tuple[int, int, int]] = []
    for word in memoryview(head).cast("Q")[1:]:
        length, kind = word >> KIND_BITS, word & KIND_MASK if table else MEMORY  # first, the stream
        if length > size or (kind == MEMORY and 2 * length >= size):
            return None
        position += _padding(position)
        table.append((position, length, kind))
        position += length
    return PartCollector(head, table) if position == size else None


def _builder(nbytes: int, kind: int) -> StringBuilder:
    return StringBuilder(nbytes, None if kind == BYTES else kind - TEXT)


def _copy(view: memoryview, kind: int) -> Any:
    if kind in (MEMORY, BYTEARRAY):
        return bytearray(view)
    builder = _builder(len(view), kind)
    builder.write(view)
    return builder.finish()


def split_in_slices(payload: Span, slice_size: int) -> Generator[None, None, list[Any]]:
    """`split`, with a pause after each slice that it copies.

    It gives no parts for a bare stream, nor after an error, which decoding will meet and report.
    """
    copies: list[tuple[int, int]] = []
    copied = 0
    try:
        parts = split(payload, copies) if payload.read(0, 1)[0] == FRAMED else []
        for index, kind in copies:
            parts[index] = yield from copy_in_slices(parts[index], kind, slice_size)
            copied += len(parts[index])
            if copied >= slice_size:
                copied = 0
                yield
    except (ValueError, IndexError, MemoryError):
        return []
    return parts


def copy_in_slices(view: memoryview, kind: int, slice_size: int) -> Generator[None, None, Any]:
    """A copy of ``view`` as a part of ``kind``. No step touches all of its pages."""
    is_string = kind not in (MEMORY, BYTEARRAY)
    target: Any
    if is_string:
        target = _builder(len(view), kind)
        slice_size += -slice_size % WORD  # whole characters
    else:
        target = bytearray() if kind == BYTEARRAY else np.empty(len(view), np.uint8).data
    for start in range(0, len(view), slice_size):
        if start:
            yield
        piece = view[start : start + slice_size]
        if is_string:
            target.write(piece)
        elif kind == BYTEARRAY:
            target += piece
        else:
            target[start : start + slice_size] = piece
    return target.finish() if is_string else target
