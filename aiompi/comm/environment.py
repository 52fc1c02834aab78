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


def Wtime() -> float:
    """Seconds on the host's monotonic clock; in a simulation, virtual time."""
    rank = current_rank()
    now: float = time.monotonic() if rank is None else rank.engine.now()
    return now


def Wtick() -> float:
    """The resolution of `Wtime`, in seconds."""
    return time.get_clock_info("monotonic").resolution


def Get_processor_name() -> str:
    """The name of this host. In a simulation, each simulated host has a name of its own."""
    rank = current_rank()
    if rank is not None and rank.engine.clock is not None:
        return f"simulated-{rank.host_of(rank.process)}"
    return os.uname().nodename


def Get_version() -> tuple[int, int]:
    """The version of the MPI standard that aiompi follows."""
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    """aiompi's name and version."""
    return f"aiompi {__version__}"


def get_vendor() -> tuple[str, tuple[int, int, int]]:
    """aiompi's name, and its version as three numbers."""
    major, minor, micro = map(int, __version__.split(".")[:3])
    return "aiompi", (major, minor, micro)


def Get_hw_resource_info() -> Info:
    """The hardware resources that ``Split_type`` can be guided by."""
    return Info.Create({"mpi_shared_memory": "true"})


def Query_thread() -> int:
    """``THREAD_FUNNELED``: only the event loop's thread communicates. Others use `from_thread`."""
    return THREAD_FUNNELED


def Is_thread_main() -> bool:
    """Whether this is the event loop's thread or, before joining, the main thread."""
    rank = current_rank()
    main = threading.main_thread().ident if rank is None else rank.engine.thread
    return main == threading.get_ident()


def Pcontrol(level: int) -> None:
    """Nothing: this is a hook for profilers."""
    integer(level, "Pcontrol: level")


class Allocation(np.ndarray[Any, np.dtype[np.uint8]]):
    """The memory behind what `Alloc_mem` returns, by which `Free_mem` knows it."""


def Alloc_mem(size: int, info: Info = INFO_NULL) -> memoryview:
    """``size`` writable bytes, set to zero. They last as long as anything refers to them."""
    count = at_least(0, size, "Alloc_mem: size", ErrorClass.SIZE)
    hints_of(info, "Alloc_mem: info")
    try:
        return np.zeros(count, np.uint8).view(Allocation).data
    except MemoryError:
        raise MPIError(
            f"Alloc_mem: there is no room for {count} bytes", ErrorClass.NO_MEM
        ) from None


def Free_mem(mem: memoryview) -> None:
    """Give up what `Alloc_mem` returned. An array that was made over it stays valid."""
    origin = None
    with contextlib.suppress(AttributeError, ValueError):
        origin = mem.obj
    if not isinstance(origin, Allocation):
        raise ArgumentTypeError(
            f"Free_mem: this {type(mem).__name__} is not from Alloc_mem, or was freed already",
            ErrorClass.BASE,
        )
    with contextlib.suppress(BufferError):  # whatever still borrows it lets it go later
        mem.release()


def Get_address(location: Any) -> int:
    """The address of a buffer's first element. None and ``BOTTOM`` stand for address 0."""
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
    """The address that is ``disp`` bytes after ``base``."""
    return integer(base, "Aint_add: base") + integer(disp, "Aint_add: disp")


def Aint_diff(addr1: int, addr2: int) -> int:
    """How many bytes ``addr1`` is after ``addr2``."""
    return integer(addr1, "Aint_diff: addr1") - integer(addr2, "Aint_diff: addr2")
