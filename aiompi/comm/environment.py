"""mpi4py's small calls about the clock, the library, threads and memory. All of them are local."""

import contextlib
import os
import threading
import time
from typing import Any

import numpy as np

from aiompi import __version__
from aiompi._util.arguments import at_least, integer
from aiompi.comm.base import current_rank
from aiompi.comm.info import INFO_NULL, Info, hints_of
from aiompi.datatypes.specs import BOTTOM, view_as_array
from aiompi.errors import ArgumentTypeError, ErrorClass, MPIError

VERSION, SUBVERSION = 4, 1
THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = range(4)
MAX_PROCESSOR_NAME = 256
MAX_LIBRARY_VERSION_STRING = 8192
MAX_DATAREP_STRING = 128
MAX_PORT_NAME = 1024
MAX_PSET_NAME_LEN = 256
MAX_STRINGTAG_LEN = 256


def Wtick() -> float:
    """Return the resolution of `Wtime`, in seconds."""
    return time.get_clock_info("monotonic").resolution


def Get_processor_name() -> str:
    """Return the name of this host. In a simulation it is ``simulated-N``, for host number N."""
    rank = current_rank()
    if rank is not None and rank.engine.clock is not None:
        return f"simulated-{rank.host_of(rank.process)}"
    return os.uname().nodename


def Get_version() -> tuple[int, int]:
    """Return the version of the MPI standard that aiompi follows: ``(4, 1)``."""
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    """Return aiompi's name and version as one string."""
    return f"aiompi {__version__}"


def get_vendor() -> tuple[str, tuple[int, int, int]]:
    """Return ``"aiompi"``, and its version as three numbers."""
    major, minor, micro = map(int, __version__.split(".")[:3])
    return "aiompi", (major, minor, micro)


def Get_hw_resource_info() -> Info:
    """Return a new `Info` with the hardware resources that `Comm.Split_type` knows."""
    return Info.Create({"mpi_shared_memory": "true"})


def Query_thread() -> int:
    """Return ``THREAD_MULTIPLE``: any thread may call, on any event loop, at any time."""
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    """Return whether this is the thread that joined the job or, before joining, the main thread."""
    rank = current_rank()
    main = threading.main_thread().ident if rank is None else rank.engine.thread
    return main == threading.get_ident()


def Pcontrol(level: int) -> None:
    """Do nothing, whatever the ``level``. MPI has this call as a hook for profilers."""
    integer(level, "Pcontrol: level")


class Allocation(np.ndarray[Any, np.dtype[np.uint8]]):
    """The memory that `Alloc_mem` returns a view of. `Free_mem` recognizes it by this class."""


def Alloc_mem(size: int, info: Info = INFO_NULL) -> memoryview:
    """Allocate memory that is set to zero. It lasts as long as anything refers to it.

    Args:
        size: The number of bytes.
        info: Hints, which have no effect.

    Returns:
        A writable view of the bytes.

    Raises:
        MPIError: There is not enough memory. The error class is ``ERR_NO_MEM``.
    """
    count = at_least(0, size, "Alloc_mem: size", ErrorClass.SIZE)
    hints_of(info, "Alloc_mem: info")
    try:
        return np.zeros(count, np.uint8).view(Allocation).data
    except MemoryError:
        raise MPIError(
            f"Alloc_mem: there is no room for {count} bytes", ErrorClass.NO_MEM
        ) from None


def Free_mem(mem: memoryview) -> None:
    """Release the view that `Alloc_mem` returned. Arrays that were made over it stay valid.

    Raises:
        TypeError: ``mem`` is not from `Alloc_mem`, or was freed already.
    """
    origin = None
    with contextlib.suppress(AttributeError, ValueError):
        origin = mem.obj
    if not isinstance(origin, Allocation):
        raise ArgumentTypeError(
            f"Free_mem: this {type(mem).__name__} is not from Alloc_mem, or was freed already",
            ErrorClass.BASE,
        )
    with contextlib.suppress(BufferError):  # it is still exported, and is released later
        mem.release()


def Get_address(location: Any) -> int:
    """Return the address of a buffer's first element. None and ``BOTTOM`` give 0.

    Raises:
        TypeError: ``location`` is not a buffer.
    """
    if location is None or location is BOTTOM:
        return 0
    try:
        array = view_as_array(location)[0]
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"Get_address: location is a {type(location).__name__}; give a buffer",
            ErrorClass.BUFFER,
        ) from None
    return array.ctypes.data


def Aint_add(base: int, disp: int) -> int:
    """Return the address that is ``disp`` bytes after the address ``base``."""
    return integer(base, "Aint_add: base") + integer(disp, "Aint_add: disp")


def Aint_diff(addr1: int, addr2: int) -> int:
    """Return the number of bytes from the address ``addr2`` to the address ``addr1``."""
    return integer(addr1, "Aint_diff: addr1") - integer(addr2, "Aint_diff: addr2")
