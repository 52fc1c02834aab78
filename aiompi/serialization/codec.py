"""Python objects to bytes and back: msgpack for the exact plain types, pickle 5 for the rest.

An object that msgpack restores exactly is sent as bare msgpack. Anything else is marked msgpack
(`aiompi.serialization.markers`) or a pickle (`aiompi.serialization.pickling`), with its arrays and
long byte strings beside that stream (`aiompi.serialization.framing`). The format depends only on
the object, since a sender can't know whether its receiver refuses pickle.
"""

import pickle
from typing import Any

from msgpack import unpackb

from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import OBJECT
from aiompi.leaf.memory import Span
from aiompi.serialization import framing, markers, pickling
from aiompi.serialization.framing import frame, split
from aiompi.serialization.markers import MarkerDecoder, MarkerEncoder

PLAIN_DEPTH = 8
PLAIN_CONTAINERS = 64
SMALLEST_INT, LARGEST_INT = -(1 << 63), (1 << 64) - 1
LONG_BYTES = framing.JOIN_LIMIT
FRAMED, MARKED, PICKLED = framing.FRAMED, framing.MARKED, framing.PICKLED
PLAIN_TEXT = markers.REPEATS_ALLOWED
SHORT_MESSAGE = 1024
"""Up to here a copy is cheaper than a view."""


class Codec:
    """One rank's encoder and decoder."""

    def __init__(self, allow_pickle: bool) -> None:
        self.allow_pickle = allow_pickle
        self.packer = markers.new_packer()
        self.containers: list[Any] = []
        self.text = 0
        """The length of the strings so far, any of which may be a repeat."""

    def _is_plain(self, value: Any, depth: int) -> bool:
        """A quick check for the common case. If it is False, a `MarkerEncoder` decides."""
        kind = type(value)
        if kind is str or kind is bytes:
            self.text += len(value)
            return self.text <= PLAIN_TEXT
        if kind is float or kind is bool or value is None:
            return True
        if kind is int:
            return bool(SMALLEST_INT <= value <= LARGEST_INT)
        if (kind is not dict and kind is not list) or (depth and not self._is_new(value, depth)):
            return False
        if kind is dict:
            mapping: dict[Any, Any] = value
            for key, item in mapping.items():
                if not (self._is_plain(key, depth + 1) and self._is_plain(item, depth + 1)):
                    return False
            return True
        items: list[Any] = value
        for item in items:  # noqa: SIM110 (a generator would not compile to a plain loop)
            if not self._is_plain(item, depth + 1):
                return False
        return True

    def _is_new(self, container: Any, depth: int) -> bool:
        # msgpack would turn one container that appears twice into two.
        if depth > PLAIN_DEPTH or len(self.containers) == PLAIN_CONTAINERS:
            return False
        for seen in self.containers:
            if seen is container:
                return False
        self.containers.append(container)
        return True

    def encode(self, value: Any) -> Buffer:
        """The message for ``value``. If it is ``borrowed``, it lies partly in its arrays."""
        self.text = 0
        plain = self._is_plain(value, 0)
        if self.containers:
            self.containers = []
        return self._bare(value) if plain else self._encode_any(value)

    def _encode_any(self, value: Any) -> Buffer:
        marker = MarkerEncoder(self.allow_pickle)
        try:
            marked = marker.run(value)
        except markers.NeedsPickle as reason:
            if not self.allow_pickle:
                raise TypeError(f"{reason} needs pickle, and allow_pickle is False") from None
        else:
            if marked is value:
                return self._bare(value)
            marker.parts[0] = self.pack(marked)
            return frame(MARKED, marker.parts)
        return frame(PICKLED, pickling.encode(value))

    def _bare(self, value: Any) -> Buffer:
        buffer = Buffer.__new__(Buffer)
        buffer.clear()
        buffer.hold(self.pack(value))
        buffer.size = buffer.nbytes
        buffer.element = OBJECT
        return buffer

    def pack(self, value: Any) -> bytes:
        """A plain or marked object as msgpack."""
        try:
            packed = self.packer(value)
        except UnicodeEncodeError:
            self.packer = markers.new_packer()
            return markers.new_packer("surrogatepass")(value)
        # Otherwise the packer would keep a buffer of that size for ever.
        if len(packed) > LONG_BYTES:
            self.packer = markers.new_packer()
        return packed

    def decode(self, payload: Span, parts: list[Any] | None = None) -> Any:
        """The object in ``payload``, whose memory its largest arrays may go on using.

        ``parts`` is what `framing.split_in_slices` gave, if it has run.
        """
        small = payload.nbytes <= SHORT_MESSAGE
        data = payload.read(0, payload.nbytes) if small else payload.view(0, payload.nbytes)
        if data[0] != FRAMED:
            return unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")
        parts = parts or split(payload, None)
        if data[1] != PICKLED:
            return MarkerDecoder(parts).read()
        if not self.allow_pickle:
            raise TypeError("it is a pickle, and allow_pickle is False")
        return pickle.loads(parts[0], buffers=parts[1:])
