"""The fields that a small access reads. Compiled, they are C fields.

`View` and `DiskFile` derive from these classes, and describe the fields.
"""

from typing import Any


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
