"""Joining at import as ``mpi4py.rc`` says, and the module's functions that differ from aiompi's."""

import os
import sys
import threading
import warnings
from typing import Any, NoReturn

import aiompi
from aiompi.blocking.derive import CLASSES, CONSTANTS, CONVERTERS, QUICK_CLASSES, blocking_function
from aiompi.blocking.exceptions import IS_MPI4PY, exception
from aiompi.blocking.handles import Comm, Datatype, Info, Pickle, buffer
from aiompi.errors import ErrorClass
from aiompi.leaf.blocking import new_handle
from aiompi.runtime.shutdown import leave_last

THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")
FLAGS = dict.fromkeys(("true", "yes", "on", "y", "1"), True)
FLAGS |= dict.fromkeys(("false", "no", "off", "n", "0"), False)

pickle = Pickle.__new__(Pickle)
pickle.__dict__ = vars(aiompi.pickle)
ERR_ABI = aiompi.ERR_LASTCODE

_join, _leave = blocking_function("Init_thread"), blocking_function("Finalize")
_allocate, _release = blocking_function("Alloc_mem"), blocking_function("Free_mem")
_class_of = blocking_function("Get_error_class")
_thread_level = aiompi.THREAD_MULTIPLE
_locks: dict[int, dict[Any, Any]] = {}
_contexts_at_fork: dict[str, Any] = {}
_is_forked_child = False


def _option(name: str, default: Any, choices: tuple[Any, ...] = (True, False)) -> Any:
    """The value of ``mpi4py.rc.name``, or of the environment variable that overrides it."""
    rc = getattr(sys.modules["mpi4py"], "rc", None) if IS_MPI4PY else None
    value = getattr(rc, name, default)
    if (text := os.environ.get(f"MPI4PY_RC_{name.upper()}")) is not None:
        value = text.lower()
        if rc is not None:
            setattr(rc, name, FLAGS.get(value, value))
    value = FLAGS.get(value, value) if isinstance(value, str) else value
    if value is not None and value not in choices:
        warnings.warn(f"mpi4py.rc.{name}: unexpected value {value!r}", RuntimeWarning, stacklevel=1)
        return default
    return value


def start() -> None:
    """Do what importing mpi4py's ``MPI`` does."""
    for name in "PROTOCOL", "THRESHOLD":
        if text := os.environ.get(f"MPI4PY_PICKLE_{name}"):
            setattr(pickle, name, int(text))
    os.register_at_fork(before=_note_contexts, after_in_child=_keep_parents_rank)
    level = THREAD_LEVELS.index(_option("thread_level", "multiple", THREAD_LEVELS))
    if aiompi.Is_initialized():
        _set_error_handlers()
    elif _option("initialize", True):
        Init_thread(level if _option("threads", True) else aiompi.THREAD_SINGLE)


def _note_contexts() -> None:
    for name in "COMM_WORLD", "COMM_SELF":
        _contexts_at_fork[name] = CONSTANTS[name]._aio._find()


def _keep_parents_rank() -> None:
    """As in mpi4py, local calls in a forked child give what they gave in its parent."""
    global _is_forked_child
    for name, context in _contexts_at_fork.items():
        if context is not None:
            CONSTANTS[name]._aio = handle = aiompi.Intracomm()
            handle._context, _is_forked_child = context, True


def _set_error_handlers() -> None:
    """Unless ``rc.errors`` is ``"exception"``, communicators and windows get MPI's own default."""
    choice = _option("errors", "exception", ("exception", "default", "abort", "fatal"))
    if choice == "exception":
        return
    handler = aiompi.ERRORS_ABORT if choice == "abort" else aiompi.ERRORS_ARE_FATAL

    def fatal(handle: Any) -> Any:
        if handle and handle.Get_errhandler() == aiompi.ERRORS_RETURN:
            handle.Set_errhandler(handler)
        return new_handle(CLASSES[type(handle)], handle, None)

    fatal(aiompi.COMM_WORLD)
    fatal(aiompi.COMM_SELF)
    from aiompi.blocking import windows  # noqa: F401

    for kind in CLASSES:
        if issubclass(kind, aiompi.Comm | aiompi.Win):
            QUICK_CLASSES.pop(kind, None)
            CONVERTERS[kind] = fatal


def Init() -> None:
    """Join the job. Importing this module has done so, unless ``rc.initialize`` is false."""
    Init_thread(aiompi.THREAD_SINGLE)


def Init_thread(required: int = aiompi.THREAD_MULTIPLE) -> int:
    """As `Init`, and return ``required``. Any thread may call, whatever that is."""
    global _thread_level
    if Is_initialized():
        raise exception(ErrorClass.OTHER, "Init: this process has joined its job already")
    _join(required)
    leave_last()
    _set_error_handlers()
    _thread_level = required
    return required


def Finalize() -> None:
    """Leave the job. Otherwise the process does so when it exits."""
    if _is_forked_child:
        return
    if aiompi.Is_finalized() or not aiompi.Is_initialized():
        raise exception(ErrorClass.OTHER, "Finalize: this process is not in a job")
    _leave()


def Is_initialized() -> bool:
    """Whether this process, or the one that forked it, has joined its job."""
    return _is_forked_child or aiompi.Is_initialized()


def Query_thread() -> int:
    """Return the level that `Init_thread` returned."""
    return _thread_level


def Get_error_class(errorcode: int) -> int:
    """Return the class of an error code."""
    return int(_class_of(errorcode))


def Alloc_mem(size: int, info: Any = None) -> Any:
    """Return a `buffer` of ``size`` new bytes."""
    return _allocate(size, Info() if info is None else info)


def Free_mem(mem: buffer) -> None:
    """Free the memory of `Alloc_mem`, and make ``mem`` empty."""
    _release(mem._view if isinstance(mem, buffer) else mem)
    mem.release()


def Get_abi_version() -> tuple[int, int]:
    """Return ``(-1, -1)``, as a library without the standard C ABI does."""
    return -1, -1


def Get_abi_info() -> Info:
    """Return a null `Info`, as a library without the standard C ABI does."""
    return Info()


def Get_abi_fortran_info() -> Info:
    """Return a null `Info`, as a library without the standard C ABI does."""
    return Info()


# These are private in mpi4py, but packages use them.


def _handleof(arg: Any) -> int:
    if not hasattr(arg, "fromhandle"):
        raise TypeError(f"_handleof: {arg!r} is not an MPI handle")
    return int(arg.handle)


def _addressof(arg: Any) -> NoReturn:
    raise NotImplementedError("aiompi's handles have no C form, so C code can't use them")


def _sizeof(arg: Any) -> int:
    kind = arg if isinstance(arg, type) else type(arg)
    return int(aiompi._sizeof(getattr(kind, "_awaited", kind)))  # type: ignore[attr-defined]


def _typecode(datatype: Datatype) -> str | None:
    return None if datatype.typechar in "V" else datatype.typechar


def _typealign(datatype: Datatype) -> int | None:
    known = datatype and (datatype.is_predefined or _typecode(datatype))
    return datatype.to_numpy_dtype().alignment if known else None


def _comm_lock_table(comm: Comm) -> dict[Any, Any]:
    return _locks.setdefault(comm.handle, {})


def _comm_lock(comm: Comm, key: Any = None) -> Any:
    return _comm_lock_table(comm).setdefault(key, threading.Lock())
