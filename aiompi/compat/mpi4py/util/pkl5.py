"""Communicators that send an object's large buffers, such as arrays, without copying them."""

# As in mpi4py, the methods return this module's requests and messages.
# mypy: disable-error-code="override"

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Any, NoReturn, Self, cast

from .. import MPI
from ..MPI import ANY_SOURCE, ANY_TAG, PROC_NULL, ROOT, Pickle, Status
from . import _parts
from ._parts import LARGE, Parts

__all__ = ["Comm", "Intercomm", "Intracomm", "Message", "Pickle", "Request", "Status", "pickle"]

pickle = Pickle()


class _Handles(tuple[Any, ...]):
    """The requests or messages of one object's parts."""

    _single: type[MPI.Request | MPI.Message]

    def __new__(cls, handles: Any = None) -> Self:
        if handles is None:
            handles = cls._single()
        return super().__new__(cls, (handles,) if isinstance(handles, cls._single) else handles)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, self._single):
            other = (other,)
        return tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return any(self)


class Request(_Handles):
    """A send or a receive that has started. It is not an ``MPI.Request``."""

    _single = MPI.Request
    _incoming: Parts | None = None

    def Free(self) -> None:
        """Give up the request. The transfer goes on."""
        for request in self:
            request.Free()

    def free(self) -> None:
        """As `Free`, but a null request is left alone."""
        for request in self:
            request.free()

    def cancel(self) -> None:
        """Try to cancel. An object with several parts goes on, since some may have arrived."""
        if len(self) == 1:
            self[0].Cancel()

    def get_status(self, status: Status | None = None) -> bool:
        """Whether it is complete. It stays active."""
        if not (self[0].Get_status(status) and all(each.Get_status() for each in self[1:])):
            return False
        if self._incoming is not None:
            _count(status, self._incoming)
        return True

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        """Whether it is complete, and the received object if so."""
        return (True, self.wait(status)) if self.get_status() else (False, None)

    def wait(self, status: Status | None = None) -> Any:
        """Wait until it is complete, and return the received object."""
        for request in reversed(self):  # the first has the status
            request.Wait(status)
        parts, self._incoming = self._incoming, None
        if parts is None:
            return None
        _count(status, parts)
        return _parts.load(pickle, parts) if len(parts[0]) else None

    @classmethod
    def get_status_all(
        cls, requests: Sequence["Request"], statuses: list[Status] | None = None
    ) -> bool:
        """Whether all are complete. They stay active."""
        return all(each.get_status(status) for each, status in _with_statuses(requests, statuses))

    @classmethod
    def testall(
        cls, requests: Sequence["Request"], statuses: list[Status] | None = None
    ) -> tuple[bool, list[Any] | None]:
        """Whether all are complete, and their objects if so."""
        if cls.get_status_all(requests, statuses):
            return True, cls.waitall(requests, statuses)
        return False, None

    @classmethod
    def waitall(
        cls, requests: Sequence["Request"], statuses: list[Status] | None = None
    ) -> list[Any]:
        """Wait until all are complete, and return their objects."""
        return [each.wait(status) for each, status in _with_statuses(requests, statuses)]


def _count(status: Status | None, parts: Parts) -> None:
    if status is not None and len(parts) > 1:
        status.Set_elements(MPI.BYTE, sum(map(len, parts)))


def _with_statuses(
    requests: Sequence[Request], statuses: list[Status] | None
) -> Iterable[tuple[Request, Status | None]]:
    if statuses is None:
        return [(request, None) for request in requests]
    statuses += [Status() for _ in range(len(requests) - len(statuses))]
    return zip(requests, statuses, strict=False)


class Message(_Handles):
    """An object that a probe has matched. It is not an ``MPI.Message``."""

    _single = MPI.Message
    _received: Sequence[Any] = ()
    _sizes: Sequence[int] = (0,)

    def __new__(cls, message: Any = None) -> Self:
        self = super().__new__(cls, message)
        if isinstance(message, Message):
            vars(self).update(vars(message))
        return self

    def free(self) -> None:
        """Do nothing."""

    def recv(self, status: Status | None = None) -> Any:
        """Receive the object."""
        return self.irecv().wait(status)

    def irecv(self) -> Request:
        """Start to receive the object."""
        parts = [_parts.allocate(size) for size in self._sizes]
        request = Request([each.Irecv(part) for each, part in zip(self, parts, strict=True)])
        request._incoming = [*self._received, *parts]
        return request

    @classmethod
    def probe(
        cls,
        comm: MPI.Comm,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self:
        """Wait for an object, and match it."""
        return cast(Self, cls._match(comm, source, tag, status, True))

    @classmethod
    def iprobe(
        cls,
        comm: MPI.Comm,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self | None:
        """Match an object, if one has come."""
        return cls._match(comm, source, tag, status, False)

    @classmethod
    def _match(
        cls, comm: MPI.Comm, source: int, tag: int, status: Status | None, blocking: bool
    ) -> Self | None:
        matched = _parts.match(comm, source, tag, Status() if status is None else status, blocking)
        if matched is None:
            return None
        messages, sizes = zip(*matched[1], strict=True)
        self = cls(messages)
        self._received, self._sizes = matched[0], sizes
        if status is not None:
            status.Set_elements(MPI.BYTE, sum(sizes) + sum(map(len, matched[0])))
        return self


class Comm(MPI.Comm):
    """A communicator whose lower-case calls use out-of-band buffers. Both sides must use one."""

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        """Send in standard mode."""
        parts = [b""] if dest == PROC_NULL else _dump(obj)
        for request in _parts.send(self.Isend, parts, dest, tag):
            request.Wait()

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        """Send in buffered mode."""
        self.ibsend(obj, dest, tag).wait()

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        """Send in synchronous mode."""
        self.issend(obj, dest, tag).wait()

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        """Start a send in standard mode. Leave the object's buffers alone until it is complete."""
        return _start(self.Isend, obj, dest, tag)

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        """Start a send in buffered mode."""
        return _start(self.Ibsend, obj, dest, tag)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        """Start a send in synchronous mode."""
        return _start(self.Issend, obj, dest, tag)

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        """Receive an object. ``buf`` is not used."""
        parts = _parts.receive(self, source, tag, Status() if status is None else status)
        _count(status, parts)
        return None if source == PROC_NULL else _parts.load(pickle, parts)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> NoReturn:
        """Raise `RuntimeError`, as mpi4py does. Use `improbe` and `Message.irecv`."""
        raise RuntimeError("unsupported")

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        """Send one object, and receive another."""
        parts = [b""] if dest == PROC_NULL else _dump(sendobj)
        requests = _parts.send(self.Isend, parts, dest, sendtag)
        received = Comm.recv(self, recvbuf, source, recvtag, status)
        for request in requests:
            request.Wait()
        return received

    def mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message:
        """Wait for an object, and match it."""
        return Message.probe(self, source, tag, status)

    def improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        """Match an object, if one has come."""
        return Message.iprobe(self, source, tag, status)

    # Each collective is the ordinary one on envelopes, followed by the parts that are not in those.

    def bcast(self, obj: Any, root: int = 0) -> Any:
        """The root's object. At the root, it shares the buffers that reach ``THRESHOLD``."""
        parts = _dump(obj) if _is_root(self, root) else []
        envelope = super().bcast(_envelope(parts), root)
        if self.Is_inter():
            # The root's neighbours don't see the envelope, so they could not join a `Bcast`.
            peers = range(_peer_count(self)) if parts else ()
            incoming = [(root, envelope)] if root >= 0 else []
            objects = _exchange(self, [(peer, parts) for peer in peers], incoming)
            return objects[0] if objects else None
        if not isinstance(envelope, list):
            return _parts.load(pickle, [envelope])
        if parts:
            requests = [self.Ibcast(part, root) for part in parts]
            parts = [part if len(part) >= pickle.THRESHOLD else bytearray(part) for part in parts]
        else:
            parts = [_parts.allocate(size) for size in envelope]
            requests = [self.Ibcast(part, root) for part in parts]
        MPI.Request.Waitall(requests)
        return _parts.load(pickle, parts)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        """At the root, each rank's object."""
        parts = _dump(sendobj) if root >= 0 else []
        envelopes = super().gather(_envelope(parts), root)
        objects = _exchange(self, [(root, parts)], enumerate(envelopes or ()))
        return None if envelopes is None else objects

    def scatter(self, sendobj: Iterable[Any] | None, root: int = 0) -> Any:
        """This rank's item of the root's objects."""
        outgoing = _dump_each(self, sendobj) if _is_root(self, root) else []
        envelope = super().scatter([_envelope(parts) for parts in outgoing], root)
        objects = _exchange(self, enumerate(outgoing), [(root, envelope)] if root >= 0 else [])
        return objects[0] if objects else None

    def allgather(self, sendobj: Any) -> list[Any]:
        """Each rank's object."""
        parts = _dump(sendobj)
        envelopes = super().allgather(_envelope(parts))
        return _exchange(self, enumerate([parts] * len(envelopes)), enumerate(envelopes))

    def alltoall(self, sendobj: Iterable[Any] | None) -> list[Any]:
        """This rank's item of each rank's objects."""
        outgoing = _dump_each(self, sendobj)
        envelopes = super().alltoall([_envelope(parts) for parts in outgoing])
        return _exchange(self, enumerate(outgoing), enumerate(envelopes))

    @cached_property
    def _private(self) -> MPI.Comm:
        """A duplicate that the program's own receives can't match. The first use is collective."""
        private: MPI.Comm | None = self.Get_attr(_keyval())
        if private is None:
            private = self.Dup()
            self.Set_attr(_keyval(), private)
        return private


class Intracomm(Comm, MPI.Intracomm):
    """Wraps an intracommunicator: ``Intracomm(MPI.COMM_WORLD)``."""


class Intercomm(Comm, MPI.Intercomm):
    """Wraps an intercommunicator."""


def _dump(obj: Any) -> Parts:
    """For a call that blocks, so that the program can't tell which buffers were copied."""
    return _parts.dump(pickle, obj, min(pickle.THRESHOLD, LARGE))


def _start(start: _parts.StartSend, obj: Any, dest: int, tag: int) -> Request:
    parts = [b""] if dest == PROC_NULL else _parts.dump(pickle, obj, pickle.THRESHOLD)
    return Request(_parts.send(start, parts, dest, tag))


def _is_root(comm: MPI.Comm, root: int) -> bool:
    return root == (ROOT if comm.Is_inter() else comm.Get_rank())


def _peer_count(comm: MPI.Comm) -> int:
    return MPI.Intercomm(comm).Get_remote_size() if comm.Is_inter() else comm.Get_size()


def _dump_each(comm: MPI.Comm, objects: Iterable[Any] | None) -> list[Parts]:
    size = _peer_count(comm)
    items = [None] * size if objects is None else list(objects)
    if len(items) != size:
        raise ValueError(f"expecting {size} items, got {len(items)}")
    return [_dump(item) for item in items]


def _is_short(parts: Parts) -> bool:
    return len(parts) == 1 and len(parts[0]) < LARGE


def _envelope(parts: Parts) -> Any:
    """A short pickle itself, or else the sizes of the parts."""
    return parts[0] if _is_short(parts) else [len(part) for part in parts]


def _exchange(
    comm: Comm, outgoing: Iterable[tuple[int, Parts]], incoming: Iterable[tuple[int, Any]]
) -> list[Any]:
    """Send parts and receive those of envelopes, each with its rank. Returns the objects."""
    private = comm._private
    requests = []
    received = []
    for source, envelope in incoming:
        if isinstance(envelope, list):
            received.append([_parts.allocate(size) for size in envelope])
            requests += [private.Irecv(part, source, 0) for part in received[-1]]
        else:
            received.append([envelope])
    for dest, parts in outgoing:
        if not _is_short(parts):
            requests += [private.Isend(part, dest, 0) for part in parts]
    if requests:
        MPI.Request.Waitall(requests)
    return [_parts.load(pickle, parts) for parts in received]


@cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, private: private.Free())
