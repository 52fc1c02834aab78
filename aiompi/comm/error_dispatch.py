"""Takes the error of a failed call to the error handler of its object.

No call looks for a handler by itself, so programs that set none pay nothing. When a program first
sets one on some class of objects, `catch_errors` wraps the public methods of that class.
"""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any
from weakref import WeakKeyDictionary

from aiompi._util.handles import kind_of
from aiompi._util.introspection import _mark as mark
from aiompi.comm.probes import Message
from aiompi.core import operation
from aiompi.core.requests import Request
from aiompi.errors import MPIError
from aiompi.leaf import lock

_wrapped: set[type] = set()
_request_owners: WeakKeyDictionary[Request, Any] = WeakKeyDictionary()
"""For the requests of objects that have a handler: the handle whose method made each."""


def _handle_error(owner: Any, error: BaseException) -> None:
    """An error that passes through several public methods is handled in the first."""
    if lock.mode() == lock.BACKGROUND:
        return  # the call that the program made will raise it too
    action = owner._error_action()
    if action is not None and isinstance(error, MPIError) and not hasattr(error, "_handled"):
        vars(error)["_handled"] = True
        owner._invoke(action, error)


def _on_operation_error(failed: operation.Operation, error: BaseException) -> None:
    for request, owner in list(_request_owners.items()):
        if request._operation is failed:
            _handle_error(owner, error)


class HandledMessage(Message):
    """A message that was claimed on a communicator with a handler. Its methods are wrapped."""

    _owner: Any = None


def _note_requests(owner: Any, result: Any) -> Any:
    """``result``, after arranging that a request or a message in it has the handler too."""
    if isinstance(result, Message):
        result = HandledMessage(result)
        result._owner = owner
    for each in result if type(result) is tuple and len(result) == 2 else [result]:
        if isinstance(each, Request):
            _request_owners[each] = owner
    return result


class HandledCoroutine:
    """Stands for the coroutine that a method of ``owner`` returned, and catches its error."""

    def __init__(self, owner: Any, coroutine: Any) -> None:
        self._owner = owner
        self._coroutine = coroutine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def __repr__(self) -> str:
        return repr(self._coroutine)

    def _watch(self, awaitable: Any) -> Generator[Any, None, Any]:
        try:
            return _note_requests(self._owner, (yield from awaitable.__await__()))
        except MPIError as error:
            _handle_error(self._owner, error)
            raise

    def _step(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except StopIteration as stop:
            stop.value = _note_requests(self._owner, stop.value)
            raise
        except MPIError as error:
            _handle_error(self._owner, error)
            raise

    def __await__(self) -> Generator[Any, None, Any]:
        return self._watch(self._coroutine)

    def send(self, value: None) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __aenter__(self) -> "HandledCoroutine":
        return HandledCoroutine(self._owner, self._coroutine.__aenter__())

    def __aexit__(self, *details: Any) -> Any:
        return self._coroutine.__aexit__(*details)


def _wrap(method: Any, owner_of: Callable[[Any], Any]) -> Any:
    @functools.wraps(method)
    def catching(self: Any, /, *args: Any, **keywords: Any) -> Any:
        owner = owner_of(self)
        if owner is None or owner._error_action() is None:
            return method(self, *args, **keywords)
        try:
            result = method(self, *args, **keywords)
        except MPIError as error:
            _handle_error(owner, error)
            raise
        if hasattr(type(result), "__await__") and hasattr(type(result), "throw"):
            return HandledCoroutine(owner, result)
        return _note_requests(owner, result)

    if inspect.iscoroutinefunction(method):
        mark(catching)
    vars(catching)["_catches_errors"] = True
    return catching


def _wrap_methods(cls: type) -> None:
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "__func__", None) or getattr(cls, name, None)
        if name.startswith("_") or not callable(function) or hasattr(function, "_catches_errors"):
            continue
        if isinstance(member, classmethod):  # a null file has the handler for `File.Open`
            setattr(cls, name, classmethod(_wrap(function, lambda each: kind_of(each)())))
        elif inspect.isroutine(member) and not isinstance(member, staticmethod):
            setattr(cls, name, _wrap(function, lambda handle: handle))
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        if subclass.__module__ == "aiompi":
            _wrap_methods(subclass)


def catch_errors(kind: type) -> None:
    """From now on, have the methods of ``kind`` and of its subclasses call error handlers."""
    if kind not in _wrapped:
        _wrapped.add(kind)
        _wrap_methods(kind)
        operation.error_callbacks[:] = [_on_operation_error]


for _name in "Recv", "recv", "Irecv", "irecv":
    setattr(HandledMessage, _name, _wrap(getattr(Message, _name), lambda message: message._owner))
