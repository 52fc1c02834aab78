"""The blocking `Win`. Like the awaited one, it is loaded on first use."""

from typing import Any, Self

import aiompi
from aiompi.blocking.derive import Handle, derived_from
from aiompi.blocking.handles import WithAttributes, WithErrhandler
from aiompi.leaf.blocking import ExportingHandle


@derived_from(aiompi.Win)
class Win(WithAttributes, WithErrhandler, Handle, ExportingHandle):
    __slots__ = ()

    def __new__(cls, win: "Win | None" = None) -> Self:
        return cls._copy(win)

    def __buffer__(self, flags: int) -> Any:
        return self._aio.tomemory()
