"""Bundles: messages that carry several items of varying size.

A bundle is a table of its items, and then each one, aligned. It may only announce a long item,
which is sent by itself afterwards. So a tree carries the short items in few messages, and no long
one is sent twice.
"""

import struct

from aiompi.datatypes.buffers import Buffer, BufferChain, NoncontiguousBuffer, length_of
from aiompi.leaf.memory import Span
from aiompi.serialization.framing import ALIGNMENT, JOIN_LIMIT, JOINED_MESSAGE

LONGEST_BUNDLED = 4096
ENTRY = struct.Struct("=qiBBxxi")
"""An item's size, element, whether its bytes are there, its layout and its shape."""


class Announcement(Buffer):
    """The size and element of an item, without its bytes."""

    def __init__(self, size: int, element: int) -> None:
        Buffer.__init__(self)
        self.size, self.element = size, element


def pack_bundle(items: list[Buffer], element: int) -> Buffer:
    """The bundle. A long one goes on using the items' memory."""
    run: list[bytes] = []
    spans: list[Span] = []
    nbytes = 0
    for item in items:
        present = type(item) is not Announcement
        run.append(ENTRY.pack(item.size, item.element, present, item.layout, item.shape))
        nbytes += item.size if present else 0
    position, apart = ENTRY.size * len(items), nbytes > JOINED_MESSAGE
    for item in items:
        if type(item) is Announcement:
            continue
        padding = -position % ALIGNMENT
        run.append(bytes(padding))
        position += padding + item.size
        offset = 0
        while offset < item.size:
            kept = apart and isinstance(item, NoncontiguousBuffer) and item.size >= JOIN_LIMIT
            piece = item if kept else item.piece(offset, item.size)
            offset += length_of(piece)
            if apart and length_of(piece) >= JOIN_LIMIT:
                spans += [Span(b"".join(run)), piece]
                run = []
            else:
                run.append(piece.read(0, piece.nbytes))
    spans.append(Span(b"".join(run)))
    if len(spans) > 1:
        return BufferChain([span for span in spans if length_of(span)], element, True)
    bundle = Buffer()
    bundle.cover(spans[0], 0, position, element)
    return bundle


def unpack_bundle(bundle: Span, count: int) -> list[Buffer]:
    """The ``count`` items of a bundle, which go on using its memory."""
    position = ENTRY.size * count
    items = []
    for size, element, present, layout, shape in ENTRY.iter_unpack(bundle.read(0, position)):
        item = Buffer() if present else Announcement(size, element)
        item.layout, item.shape = layout, shape
        if present:
            position += -position % ALIGNMENT
            item.cover(bundle, position, size, element)
            position += size
        items.append(item)
    return items
