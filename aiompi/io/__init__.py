"""MPI-IO. It is loaded on first use.

`File` (file.py) gets its reads and writes from access.py. independent.py runs those of one rank,
and two_phase.py the collective ones. control.py has the calls that move no data. A call that can't
finish at once is a `FileOperation` (operation.py). view.py and blocks.py say which bytes it
touches, and disk.py reads and writes them.
"""

from aiompi._util.introspection import make_entry_points
from aiompi.io.control import DISP_CUR, DISPLACEMENT_CURRENT, SEEK_CUR, SEEK_END, SEEK_SET
from aiompi.io.datarep import Register_datarep
from aiompi.io.file import FILE_NULL, File
from aiompi.io.state import (
    MODE_APPEND,
    MODE_CREATE,
    MODE_DELETE_ON_CLOSE,
    MODE_EXCL,
    MODE_RDONLY,
    MODE_RDWR,
    MODE_SEQUENTIAL,
    MODE_UNIQUE_OPEN,
    MODE_WRONLY,
)

__all__ = [
    "DISPLACEMENT_CURRENT",
    "DISP_CUR",
    "FILE_NULL",
    "MODE_APPEND",
    "MODE_CREATE",
    "MODE_DELETE_ON_CLOSE",
    "MODE_EXCL",
    "MODE_RDONLY",
    "MODE_RDWR",
    "MODE_SEQUENTIAL",
    "MODE_UNIQUE_OPEN",
    "MODE_WRONLY",
    "SEEK_CUR",
    "SEEK_END",
    "SEEK_SET",
    "File",
    "Register_datarep",
]

make_entry_points(File)
