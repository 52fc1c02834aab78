"""Python objects to bytes and back.

An object is marked msgpack (`markers`), with its long arrays and strings beside that stream
(`framing`). What that can't hold, such as very deep nesting, is a pickle (`pickling`). The format
does not depend on the receiver, which may begin to refuse pickle after the message has left.
"""

import pickle
from functools import partial
from sys import modules
from typing import Any

from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import OBJECT, UNCHECKED
from aiompi.leaf import encoding, plain_pickle
from aiompi.leaf.lock import call_user_code
from aiompi.leaf.memory import Span
from aiompi.serialization import framing, markers, pickling
from aiompi.serialization.framing import frame, split
from aiompi.serialization.markers import MarkerDecoder, MarkerEncoder
from aiompi.serialization.pickling import CHOSEN

FRAMED, MARKED, PICKLED, CUSTOM = framing.FRAMED, framing.MARKED, framing.PICKLED, framing.CUSTOM
dumps, loads, PROTOCOL = plain_pickle.dumps, plain_pickle.loads, 5


class Codec:
    """One rank's encoder and decoder.

    Each is None while it is in use, since an object's own code may send or receive.
    """

    def __init__(self, allow_pickle: bool) -> None:
        self.allow_pickle = allow_pickle
        self.encoder: MarkerEncoder | None = None
        self.decoder: MarkerDecoder | None = None

    def encode(self, value: Any, call: str = "") -> Buffer:
        """The message for ``value``. If it is ``borrowed``, it lies partly in its arrays.

        ``call`` is the name of the call that sends it.
        """
        if CHOSEN and self.allow_pickle and pickling.is_users(value, call):
            return frame(CUSTOM, [b"", call_user_code(pickling.dump_with_chosen, value)])
        encoder, self.encoder = self.encoder, None
        if encoder is None:
            encoder = MarkerEncoder()
        stream = Buffer.__new__(Buffer)
        stream.clear()
        try:
            parts = encoder.run(value, self.allow_pickle, stream)
        except markers.NeedsPickle as reason:
            if not self.allow_pickle:
                raise TypeError(f"{reason} needs pickle, and allow_pickle is False") from None
        else:
            stream.size, stream.element = stream.nbytes, OBJECT
            return stream if parts is None else frame(MARKED, [stream, *parts])
        finally:
            self.encoder = encoder
        return frame(PICKLED, call_user_code(pickling.encode, value))

    def decode(self, payload: Span, parts: list[Any] | None = None) -> Any:
        """The object in ``payload``, whose memory its largest arrays may go on using.

        It never refers to a read-only ``payload``, so that memory may be used again at once.
        ``parts`` is what `framing.split_in_slices` gave, if it has run.
        """
        if encoding.first_byte(payload) == FRAMED:
            parts = parts or split(payload, None)
            form = payload.read(1, 1)[0]
            if form != MARKED:
                return self._unpickle(form, parts)
            payload = Span(parts[0])
        decoder, self.decoder = self.decoder, None
        if decoder is None:
            decoder = MarkerDecoder()
        try:
            return decoder.run(payload, parts, self.allow_pickle)
        finally:
            self.decoder = decoder

    def pickled(self, value: Any) -> Buffer:
        """The message of a blocking ``send``: exactly the bytes of ``MPI.pickle``, as in mpi4py."""
        if not self.allow_pickle:
            raise TypeError("a blocking send needs pickle, and allow_pickle is False")
        data = call_user_code(pickling.dump_with_chosen, value) if CHOSEN else dumps(value)
        if data is None:
            on_device = "torch.cuda" in modules or "numba.cuda" in modules
            dump = pickling.dumps_with_device_arrays if on_device else pickle.dumps
            data = call_user_code(dump, value, PROTOCOL)
        buffer = Buffer.__new__(Buffer)
        buffer.clear()
        buffer.hold(data)
        buffer.size, buffer.element = buffer.nbytes, UNCHECKED
        return buffer

    def unpickled(self, payload: Span) -> Any:
        """The object in what a blocking call sent. An empty message gives None, as in mpi4py."""
        if not self.allow_pickle:
            raise TypeError(framing.REFUSED)
        if payload.nbytes == 0:
            return None
        value = NotImplemented if CHOSEN else loads(payload)
        if value is not NotImplemented:
            return value
        load, data = (pickling.PICKLE if CHOSEN else pickle).loads, payload.view(0, payload.nbytes)
        return call_user_code(load, data)

    def _unpickle(self, form: int, parts: list[Any]) -> Any:
        if not self.allow_pickle:
            raise TypeError(framing.REFUSED)
        if form == CUSTOM:
            return call_user_code(pickling.PICKLE.loads, parts[1])
        return call_user_code(partial(pickle.loads, buffers=parts[1:]), parts[0])
