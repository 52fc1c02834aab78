"""The blocking `File`. Like the awaited one, it is loaded on first use."""

from collections.abc import Callable
from typing import Any, Self

import aiompi
from aiompi.blocking.derive import Handle, blocking_form, blocking_function, derived_from
from aiompi.blocking.handles import WithErrhandler


@derived_from(aiompi.File)
class File(WithErrhandler, Handle):
    __slots__ = ()

    def __new__(cls, file: "File | None" = None) -> Self:
        return cls._copy(file)

    @property
    def atomicity(self) -> Any:
        """As `Get_atomicity` and `Set_atomicity`."""
        return self.Get_atomicity()

    @atomicity.setter
    def atomicity(self, flag: bool) -> None:
        self.Set_atomicity(flag)


def Register_datarep(
    datarep: str,
    read_fn: Callable[..., None] | None,
    write_fn: Callable[..., None] | None,
    extent_fn: Callable[[Any], int],
) -> None:
    """Define a data representation for `File.Set_view`, as `aiompi.Register_datarep` does."""

    def adapted(function: Any) -> Any:
        return (lambda *args: function(*blocking_form(args))) if callable(function) else function

    blocking_function("Register_datarep")(datarep, *map(adapted, (read_fn, write_fn, extent_fn)))
