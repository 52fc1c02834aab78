"""The fields that a small access reads. Compiled, they are C fields.

`View`, `DiskFile` and `FileState` derive from these classes, and describe the fields.
"""

from typing import Any

from aiompi.core.progress import ProgressEngine


class ViewFields:
    origin: int
    size: int
    etype_size: int
    contiguous: bool
    datarep: Any


class DiskFields:
    descriptor: int
    nowait: int
    quick_until: float
    atomic: bool
    last_call: Any


class StateFields:
    engine: ProgressEngine
    view: Any
    disk: Any
    amode: int
    position: int
    closed: bool
