"""Carries an exception to the caller, with the cause, context and traceback that pickle leaves out.

Without pickle, an exception arrives as its nearest built-in or aiompi class.
"""

import builtins
import traceback
from collections.abc import Generator
from types import FunctionType, TracebackType
from typing import Any

from aiompi import errors
from aiompi.errors import MPIError
from aiompi.pool.payloads import Packed, detached, pack, pickled, unpack

Frame = tuple[str, int, str]
"""A file, a line and a function's name."""
Link = tuple[Packed | None, str, list[Frame], bool]
"""An exception (None if it can't be sent), its summary, its frames, and whether the next link is
its cause. If not, the next link is its context."""
PackedError = tuple[list[Link], str]
"""The chain of exceptions, and the first one's traceback as text."""

KNOWN: dict[str, type[BaseException]] = {
    name: kind
    for name, kind in (vars(builtins) | vars(errors)).items()
    if isinstance(kind, type) and issubclass(kind, BaseException)
}


def pack_error(error: BaseException, allow_pickle: bool) -> PackedError:
    """``error`` as plain data, without the worker's own frames. It raises nothing."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    is_group = isinstance(error, BaseExceptionGroup)  # its members' causes are only in the text
    text = "".join(traceback.format_exception(type(error), error, frames, chain=is_group))
    links: dict[int, Link] = {}
    each: BaseException | None = error
    while each is not None and id(each) not in links:
        summary = traceback.format_exception_only(each)[0].strip()
        places = [
            (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(frames)
        ]
        packed = _pack_one(each, summary, allow_pickle)
        links[id(each)] = packed, summary, places, each.__cause__ is not None
        each = each.__cause__ if each.__suppress_context__ else each.__context__
        frames = None if each is None else each.__traceback__
    return list(links.values()), text.rstrip()


def _pack_one(error: BaseException, summary: str, allow_pickle: bool) -> Packed | None:
    try:
        if allow_pickle:
            return detached(pickled(error, "the exception", False))
        base = next(each for each in type(error).__mro__ if KNOWN.get(each.__name__) is each)
        if base is Exception:
            return None
        try:
            arguments = error.__reduce__()[1] if base is type(error) else (summary,)
            return detached(pack((base.__name__, arguments), "the exception", False))
        except TypeError:
            return pack((base.__name__, (summary,)), "the exception", False)
    except Exception:
        return None


def unpack_error(packed: PackedError, allow_pickle: bool, call: str, worker: str) -> Exception:
    """The exception to raise for one that ``call`` raised on ``worker``."""
    try:
        return _unpack_chain(packed, allow_pickle, call, worker)
    except Exception as error:
        return MPIError(f"Pool: {call} failed on {worker}, whose report is malformed: {error!r}")


def _unpack_chain(packed: PackedError, allow_pickle: bool, call: str, worker: str) -> Exception:
    links, text = packed
    first = _unpack_one(links[0][0], allow_pickle)
    # A task's SystemExit must not end the caller, nor its StopIteration look like a map's end.
    if not isinstance(first, Exception) or isinstance(first, StopIteration | StopAsyncIteration):
        first = MPIError(f"Pool: {call} raised {links[0][1]}")
    chain: list[BaseException] = [first]
    for each, summary, _, _ in links[1:]:
        error = _unpack_one(each, allow_pickle)
        chain.append(MPIError(summary) if error is None else error)
    for error, following, link in zip(chain, [*chain[1:], None], links, strict=True):
        # An exception's own `__setattr__` may refuse, as that of a frozen dataclass does.
        BaseException.__setattr__(error, "__cause__" if link[3] else "__context__", following)
        error.with_traceback(_traceback(link[2]))
    notes = [*getattr(first, "__notes__", ()), f"Raised on {worker}, in {call}:\n{text}"]
    BaseException.__setattr__(first, "__notes__", notes)
    return first


def _unpack_one(packed: Packed | None, allow_pickle: bool) -> BaseException | None:
    try:
        value: Any = None if packed is None else unpack(packed, allow_pickle)
        if type(value) is tuple:
            value = KNOWN[value[0]](*value[1])
    except Exception:
        return None
    return value if isinstance(value, BaseException) else None


def _idle() -> Generator[None, None, None]:
    yield


def _traceback(frames: list[Frame]) -> TracebackType | None:
    """A traceback through generators that never ran, each with the place of one remote frame."""
    inner = None
    for file, line, name in reversed(frames):
        # Printing a traceback reads its files, so a worker may name only Python sources.
        file = file if file.endswith((".py", ">")) else f"<{file}>"
        code = _idle.__code__.replace(co_filename=file, co_name=name, co_firstlineno=line)
        inner = TracebackType(inner, FunctionType(code, {})().gi_frame, -1, line)
    return inner
