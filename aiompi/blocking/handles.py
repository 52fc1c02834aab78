"""The blocking classes. Each body has only what mpi4py does differently from the awaited class."""

import functools
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import aiompi
from aiompi.blocking.derive import (
    CONSTANTS,
    CONVERTERS,
    Handle,
    blocking_form,
    derived_from,
    reduce_constant,
)
from aiompi.blocking.exceptions import Exception, exception
from aiompi.errors import ErrorClass
from aiompi.leaf.blocking import new_handle, reuse_memory

Callback = Callable[..., Any]
LARGEST_TAG = 2**31 - 1
BUFFER_EXPORTS = sys.version_info >= (3, 12) or not hasattr(aiompi.buffer, "__buffer__")
"""False on Python 3.11 without a compiler, where numpy could not read a `buffer`."""


def is_constant(handle: Any) -> bool:
    """Whether ``handle`` is one of the module's own, and not another handle on its object."""
    return any(handle is each for each in CONSTANTS.values())


def _attribute_callback(function: Any) -> Any:
    """It gets a blocking handle. As in mpi4py, its exception is printed and becomes a code."""

    def call(handle: Any, keyval: int, value: Any) -> Any:
        try:
            return function(blocking_form(handle), keyval, value)
        except Exception:
            raise
        except BaseException as error:
            traceback.print_exc()
            raise exception(ErrorClass.OTHER, f"{function!r} raised {error!r}") from error

    return call if callable(function) else function


class WithAttributes:
    """For the classes that have attributes."""

    __slots__ = ()
    _integer_keyvals: ClassVar[set[int]] = set()

    @classmethod
    def Create_keyval(
        cls: Any,
        copy_fn: Callback | bool | None = None,
        delete_fn: Callback | None = None,
        nopython: bool = False,
    ) -> int:
        """Return a new key for attributes. With ``nopython``, their values must be ints."""
        callbacks = map(_attribute_callback, (copy_fn, delete_fn))
        keyval: int = cls._derived_Create_keyval(*callbacks, nopython)
        if nopython:
            cls._integer_keyvals.add(keyval)
        return keyval

    def Set_attr(self: Any, keyval: int, attrval: Any) -> None:
        """Store ``attrval`` under ``keyval``, after deleting the value that was there."""
        is_integer = keyval in self._integer_keyvals
        self._derived_Set_attr(keyval, operator.index(attrval) if is_integer else attrval)


class WithErrhandler:
    """For the classes that have an error handler."""

    __slots__ = ()

    @classmethod
    def Create_errhandler(cls: Any, errhandler_fn: Callback) -> Any:
        """Return a handler that calls ``errhandler_fn(handle, errorcode)`` in place of raising."""
        function = errhandler_fn.__call__  # type: ignore[operator]
        return cls._derived_Create_errhandler(lambda aio, code: function(blocking_form(aio), code))


@derived_from(aiompi.buffer)
class buffer(aiompi.buffer):
    __repr__ = object.__repr__


def buffer_over(view: memoryview) -> buffer | memoryview:
    """A `buffer` for memory that aiompi gave as a view of bytes."""
    if not BUFFER_EXPORTS:
        return view
    made = buffer.__new__(buffer)
    made._view = view
    return made


@derived_from(aiompi.Pickle)
class Pickle(aiompi.Pickle):
    def __init__(
        self,
        dumps: Callback | None = None,
        loads: Callback | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        super().__init__(dumps, loads and functools.partial(_load, loads), protocol, threshold)


def _load(loads: Callback, data: Any, **keywords: Any) -> Any:
    return loads(buffer(data) if isinstance(data, memoryview) else data, **keywords)


@derived_from(aiompi.Status)
class Status(aiompi.Status):
    __repr__ = object.__repr__

    @classmethod
    def f2py(cls, arg: Any) -> "Status":
        """Return the status for which `py2f` gave the list ``arg``."""
        return Status(aiompi.Status.f2py(arg))

    def tomemory(self) -> memoryview:
        """Return a copy of the fields, as ints in the order of `py2f`."""
        fields = b"".join([each.to_bytes(8, "little", signed=True)[:4] for each in self.py2f()])
        return memoryview(bytearray(fields)).cast("i")


@derived_from(aiompi.Datatype)
class Datatype(WithAttributes, aiompi.Datatype):
    __repr__ = object.__repr__
    __hash__ = None  # type: ignore[assignment]

    def __new__(cls, datatype: Any = None) -> Self:
        handle = super().__new__(cls)
        if not (datatype is None or isinstance(datatype, aiompi.Datatype)):
            raise TypeError(f"Datatype: give a Datatype, not {datatype!r}")
        aiompi.Datatype.__init__(handle, datatype)
        return handle

    def __init__(self, *args: Any, **keywords: Any) -> None:
        """`__new__` does all, as in mpi4py, so that a subclass need not call this."""

    def __reduce__(self) -> Any:
        return (self.is_predefined and reduce_constant(self)) or super().__reduce__()

    @classmethod
    def _unpickle(cls, steps: list[Any]) -> Any:
        handle = super()._unpickle(steps)
        return handle.Commit() if handle else handle

    def _id_key(self) -> Any:
        return aiompi.Datatype(self)

    @classmethod
    def fromhandle(cls: Any, handle: int) -> Any:
        """Return a handle on the datatype whose id is ``handle``."""
        return Datatype(cls._derived_fromhandle(handle))

    @classmethod
    def fromcode(cls: Any, code: str) -> Any:
        """Return the predefined datatype for a type code such as ``"d"``."""
        try:
            found = aiompi._typedict.get(code) or cls._derived_fromcode(code)  # type: ignore[attr-defined]
        except KeyError as error:
            raise ValueError(*error.args) from None
        return next((each for each in CONSTANTS.values() if each == found), found)

    def Free(self: Any) -> None:
        """Free a derived datatype, and make this handle null."""
        if self and self.is_named:
            raise exception(ErrorClass.TYPE, f"Free: {self.name} is predefined")
        self._derived_Free()

    def free(self) -> None:
        """As `Free`, but null and predefined handles are no error."""
        if not self.is_predefined:
            self.Free()
        elif not self._constant:
            aiompi.Datatype.__init__(self)


@derived_from(aiompi.Info)
class Info(Handle):
    __slots__ = ()

    def __new__(cls, info: "Info | None" = None) -> Self:
        return cls._copy(info)

    def __reduce__(self) -> Any:
        return reduce_constant(self) or (type(self).Create, (self.items(),))  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        return bool(self._aio)

    def __len__(self) -> int:
        return len(self._aio)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._aio))

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: str) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        self.pop(key)


@derived_from(aiompi.Errhandler)
class Errhandler(Handle):
    __slots__ = ()

    def __new__(cls, errhandler: "Errhandler | None" = None) -> Self:
        return cls._copy(errhandler)

    def Free(self) -> None:
        """Make this handle null, unless it is a constant."""
        if not self:
            raise exception(ErrorClass.ERRHANDLER, "Free: the handler is null, or was freed")
        self.free()


def _reduce(function: Callback, left: Any, right: Any, datatype: Any) -> Any:
    """Call the function of `Op.Create`, with mpi4py's kinds of argument."""
    if datatype is None:
        return function(left, right, None)
    try:
        ours = datatype._blocking
    except AttributeError:
        ours = datatype._blocking = Datatype(datatype)
    return function(buffer_over(left), buffer_over(right), ours)


@derived_from(aiompi.Op)
class Op(Handle):
    __slots__ = ()

    def __new__(cls, op: "Op | None" = None) -> Self:
        return cls._copy(op)

    def __reduce__(self) -> Any:
        function = self._aio._function
        if function is None:
            return reduce_constant(self)
        given = function.args[0] if getattr(function, "func", None) is _reduce else function
        return type(self).Create, (given, self.is_commutative)

    @classmethod
    def Create(cls: Any, function: Callback, commute: bool = False) -> Any:
        """Return an operation that calls ``function(invec, inoutvec, datatype)``."""
        if not callable(function):
            raise TypeError(f"Op.Create: {function!r} is not callable")
        op = cls._derived_Create(functools.partial(_reduce, function), commute)
        op._aio._name = getattr(function, "__name__", repr(function))
        return op

    def Free(self) -> None:
        """Free an operation from `Create`, and make this handle null."""
        if self and self.is_predefined:
            raise exception(ErrorClass.OP, "Free: the operation is predefined")
        self._derived_Free()

    def free(self) -> None:
        """As `Free`, but null and predefined handles are no error."""
        if not is_constant(self):
            self._aio = aiompi.Op()


@derived_from(aiompi.Request)
class Request(Handle):
    __slots__ = ()

    def __new__(cls, request: "Request | None" = None) -> Self:
        if not request or not isinstance(request, Request):
            return cls._copy(None if isinstance(request, Request) else request)
        if not isinstance(request._aio, cls._awaited):
            raise TypeError(f"{cls.__name__}: {request!r} is another kind of request")
        handle: Self = new_handle(cls, request._aio, request._owner)
        return handle

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request):
            return NotImplemented
        return self._aio is other._aio or not (self or other)

    def Free(self) -> None:
        """Make the request null, and let the operation finish."""
        if not self:
            raise exception(ErrorClass.REQUEST, "Free: the request is null, or was freed")
        self.free()

    def Cancel(self) -> None:
        """Cancel the operation if nothing was or will be delivered. Then call `Wait`."""
        if not self._aio._active:
            raise exception(ErrorClass.REQUEST, "Cancel: the request is null or inactive")
        self._derived_Cancel()

    def cancel(self) -> None:
        """As `Cancel`."""
        self.Cancel()


@derived_from(aiompi.Prequest)
class Prequest(Request):
    __slots__ = ()


@derived_from(aiompi.Grequest)
class Grequest(Request):
    __slots__ = ()

    @classmethod
    def Start(
        cls: Any,
        query_fn: Callback | None = None,
        free_fn: Callback | None = None,
        cancel_fn: Callback | None = None,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Return a request for an operation of the program's own, which `Complete` ends."""
        query = query_fn and functools.partial(_query, query_fn)
        return Grequest._derived_Start(query, free_fn, cancel_fn, args, kwargs)  # type: ignore[attr-defined]


def _query(query_fn: Callback, awaited: aiompi.Status, /, *args: Any, **keywords: Any) -> None:
    status = Status(awaited)
    query_fn(status, *args, **keywords)
    aiompi.Status.__init__(awaited, status)


@derived_from(aiompi.Session)
class Session(WithErrhandler, Handle):
    __slots__ = ()

    def __new__(cls, session: "Session | None" = None) -> Self:
        return cls._copy(session)


@derived_from(aiompi.Group)
class Group(Handle):
    __slots__ = ()

    def __new__(cls, group: "Group | None" = None) -> Self:
        return cls._copy(group)


def _without_buffer(name: str, position: int, *args: Any, **keywords: Any) -> Any:
    """The object receive ``name``, which needs no buffer, but was given one or its size."""
    given = args[position] if len(args) > position else keywords.get("buf", keywords.get("recvbuf"))
    if not hasattr(given, "__index__") or hasattr(given, "__len__"):
        buffer.frombuffer(given)
    if name != "irecv":
        warnings.warn("the 'buf' argument is deprecated", UserWarning, stacklevel=2)
    others = {key: each for key, each in keywords.items() if key not in ("buf", "recvbuf")}
    cleared = [None if index == position else each for index, each in enumerate(args)]
    return getattr(Comm, name)(*cleared, **others)


@derived_from(aiompi.Comm)
class Comm(WithAttributes, WithErrhandler, Handle):
    __slots__ = ()
    _RARE: ClassVar[dict[str, Any]] = {
        "recv": ("buf", functools.partial(_without_buffer, "recv", 1)),
        "irecv": ("buf", functools.partial(_without_buffer, "irecv", 1)),
        "sendrecv": ("recvbuf", functools.partial(_without_buffer, "sendrecv", 4)),
    }
    _parent: ClassVar[Any] = None

    def __new__(cls, comm: "Comm | None" = None) -> Self:
        return cls._copy(comm)

    @property
    def aio(self) -> Any:
        """The awaitable form of this communicator. `wrap` is the way back."""
        return self._aio

    @classmethod
    def Get_parent(cls) -> Any:
        """Return the intercommunicator to the group that spawned this job, or a null one."""
        if Comm._parent is None:
            Comm._parent = Intercomm()
        Comm._parent._aio = Intercomm._derived_Get_parent()._aio  # type: ignore[attr-defined]
        return Comm._parent

    def Get_attr(self, keyval: int) -> Any:
        """Return the value that is stored under ``keyval``, or None."""
        value = self._derived_Get_attr(keyval)
        return LARGEST_TAG if keyval == aiompi.TAG_UB else value


@derived_from(aiompi.Intracomm)
class Intracomm(Comm):
    __slots__ = ()


@derived_from(aiompi.Topocomm)
class Topocomm(Intracomm):
    __slots__ = ()


@derived_from(aiompi.Cartcomm)
class Cartcomm(Topocomm):
    __slots__ = ()


@derived_from(aiompi.Graphcomm)
class Graphcomm(Topocomm):
    __slots__ = ()


@derived_from(aiompi.Distgraphcomm)
class Distgraphcomm(Topocomm):
    __slots__ = ()


@derived_from(aiompi.Intercomm)
class Intercomm(Comm):
    __slots__ = ()


@derived_from(aiompi.Message)
class Message(Handle):
    __slots__ = ()

    def __new__(cls, message: "Message | None" = None) -> Self:
        return cls._copy(message)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        ours, theirs = self._aio, other._aio
        return ours == theirs or ours == aiompi.MESSAGE_NO_PROC == theirs or not (ours or theirs)

    def free(self) -> None:
        """Make a copy of ``MESSAGE_NO_PROC`` null. Any other message must be received."""
        if self._aio == aiompi.MESSAGE_NO_PROC and not is_constant(self):
            self._aio = aiompi.Message()


reuse_memory(Request)
reuse_memory(Message)
CONVERTERS.update({memoryview: buffer_over, aiompi.Datatype: Datatype})
