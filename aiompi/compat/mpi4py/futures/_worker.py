"""A worker's side, and the messages between it and the master, which is rank 0.

The master sends a call and gets its outcome, one at a time. The tag says how both are pickled.
"""

import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from aiompi.launch import program
from aiompi.serialization.pickling import CHOSEN

from .. import MPI
from ..util import _parts, pkl5
from ..util._parts import Parts

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Outcome = tuple[Any, BaseException | None]
"""A result and None, or None and an exception."""

MPI_PICKLE, PKL5_PICKLE, STANDARD_PICKLE, STOP = range(4)
"""The tags. The third is for `prepare`, as the main module may yet change ``MPI.pickle``."""
_STANDARD = MPI.Pickle()
MAIN_NAME = "__worker__"

local = threading.local()
importing_main = False


class RemoteTraceback(Exception):
    """The cause of an exception from a worker. Its text is the traceback there."""


def get_comm_workers() -> MPI.Intracomm:
    """In a task or an initializer: a communicator of all the executor's workers."""
    comm: MPI.Intracomm | None = getattr(local, "comm", None)
    if comm is None:
        raise RuntimeError("communicator is not accessible")
    return comm


def dump(obj: Any, tag: int) -> Parts:
    """Pickle a call or a reply."""
    if tag == MPI_PICKLE and CHOSEN:  # the program's serializer may lack out-of-band buffers
        return [MPI.pickle.dumps(obj)]
    return _parts.dump(_pickle(tag), obj, _parts.LARGE)


def _pickle(tag: int) -> MPI.Pickle:
    return MPI.pickle if tag == MPI_PICKLE else pkl5.pickle if tag == PKL5_PICKLE else _STANDARD


def load_outcome(parts: Parts, tag: int) -> Outcome:
    """At the master: the outcome in a reply."""
    try:
        value, remote_traceback = _parts.load(_pickle(tag), parts)
    except BaseException as error:
        return None, error
    if remote_traceback is None:
        return value, None
    value.__cause__ = RemoteTraceback(remote_traceback)
    return None, value


def serve(master: MPI.Comm, workers: MPI.Intracomm) -> None:
    """Run the master's calls until it says to stop. Then free ``workers``."""
    outer, local.comm = getattr(local, "comm", None), workers
    status = MPI.Status()
    try:
        while _serve_one(master, status):
            pass
    finally:
        local.comm = outer
    workers.free()


def _serve_one(master: MPI.Comm, status: MPI.Status) -> bool:
    parts = _parts.receive(master, 0, MPI.ANY_TAG, status)
    if (tag := status.tag) == STOP:
        return False
    try:
        function, args, kwargs = _parts.load(_pickle(tag), parts)
        del parts
        reply = dump((function(*args, **kwargs), None), tag)
    except BaseException as error:
        reply = _dump_error(error, tag)
    for request in _parts.send(master.Isend, reply, 0, tag):
        request.Wait()
    return True


def _dump_error(error: BaseException, tag: int) -> Parts:
    def described(error: BaseException) -> tuple[BaseException, str]:
        comm, text = get_comm_workers(), "".join(traceback.format_exception(error))
        where = f"Worker {comm.rank} of {comm.size} on {socket.gethostname()}"
        return error, f'\n### {where}\n"""\n{text}"""'

    try:
        return dump(described(error), tag)
    except BaseException as unpicklable:
        return dump(described(unpicklable), tag)


def describe_main() -> tuple[str, str] | None:
    """At the master: the first two arguments of `program.load` that give its main module."""
    main = sys.modules[MAIN_NAME] = sys.modules["__main__"]  # results may name the workers' module
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    if spec is not None and spec.name != "__main__":
        return "-m", spec.name
    if spec is not None and spec.origin:  # a directory or a zip file
        return "--", os.path.dirname(spec.origin)
    return ("--", os.path.abspath(file)) if file and os.path.isfile(file) else None


def prepare(
    path: list[str],
    wdir: str | None,
    env: dict[str, str],
    main: tuple[str, str] | None,
    names: dict[str, Any],
) -> None:
    """Apply an executor's options, and run the master's main module under another name."""
    global importing_main
    sys.path += [entry for entry in path if entry not in sys.path]
    if wdir is not None:
        os.chdir(wdir)
    os.environ.update(env)
    if main is None:
        vars(sys.modules["__main__"]).update(names)
        return
    code, module = program.load(*main, [])
    sys.modules[MAIN_NAME] = module
    vars(module).update(names, __name__=MAIN_NAME)
    importing_main = True
    try:
        exec(code, vars(module))
    finally:
        importing_main = False
