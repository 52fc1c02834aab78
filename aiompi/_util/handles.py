"""`HandleMethods`: integer ids for handles, and how a handle is copied and pickled.

An id means something only in the process that took it. The table keeps the handle, so the id works
until the object is freed, as in MPI. Every null handle has the id 0.
"""

import importlib
import itertools
from typing import Any, Self

from aiompi._util.arguments import integer
from aiompi.errors import ArgumentValueError
from aiompi.leaf import lock

_handles: dict[int, Any] = {}
_ids: dict[Any, int] = {}
_new_ids = itertools.count(1)
_sweep_at = 0
_kinds_with_ids: set[type] = set()


def kind_of(cls: type) -> Any:
    """The public class, such as `Comm`, that ``cls`` is or derives from."""
    return next(each for each in cls.__mro__ if HandleMethods in each.__bases__)


def _constants(kind: type) -> dict[str, Any]:
    """The predefined handles of a kind, by name."""
    found = vars(importlib.import_module("aiompi._api")) | vars(importlib.import_module("aiompi"))
    return {name: each for name, each in found.items() if name.isupper() and isinstance(each, kind)}


def _id_of(handle: Any) -> int:
    with lock.held:
        return _find_or_add(handle) if handle else 0


def _find_or_add(handle: Any) -> int:
    global _ids, _sweep_at
    kind = kind_of(type(handle))
    if kind not in _kinds_with_ids:  # the table must keep a constant, not a copy that is freed
        _kinds_with_ids.add(kind)
        for constant in _constants(kind).values():
            _id_of(constant)
    number = _ids.get((kind, handle._id_key()), 0)
    if _handles.get(number):
        return number
    if len(_handles) >= _sweep_at:
        # Freeing a handle may change its hash, so its key can't be looked up to remove it.
        _ids = {key: each for key, each in _ids.items() if _handles.get(each)}
        for each in _handles.keys() - _ids.values():
            _handles.pop(each, None)
        _sweep_at = 2 * len(_handles) + 16
    kept, number = handle._id_handle(), next(_new_ids)
    _ids[kind, kept._id_key()], _handles[number] = number, kept
    return number


class HandleMethods:
    """What every class of handles has. A public class lists it among its own bases.

    That class must give a null handle without arguments, and only a null handle may be false.
    """

    __slots__ = ()

    def _id_key(self) -> Any:
        """A hashable value that is equal for the handles on one object."""
        return self

    def _id_handle(self) -> Any:
        """The handle that an id stands for. It must become null when the object is freed."""
        return self

    @property
    def handle(self) -> int:
        """This object's id in this process. It keeps the object alive until that is freed."""
        return _id_of(self)

    def toint(self) -> int:
        """Return `handle`."""
        return _id_of(self)

    def py2f(self) -> int:
        """Return `handle`. It is of no use to Fortran or C code."""
        return _id_of(self)

    @classmethod
    def fromhandle(cls, handle: int) -> Self:
        """Return a handle on the object whose id is ``handle``. The id 0 gives a null handle.

        Raises:
            ValueError: No object of this class has that id, or it has been freed.
        """
        kind, number = kind_of(cls), integer(handle, "the id of a handle")
        found = _handles.get(number)
        if number and not (found and isinstance(found, kind)):
            raise ArgumentValueError(
                f"{number} is the id of no {kind.__name__} in this process, or that was freed"
            )
        result: Self = found._id_handle() if found else kind()
        return result

    @classmethod
    def fromint(cls, arg: int, /) -> Self:
        """As `fromhandle`, for the id ``arg``."""
        return cls.fromhandle(arg)

    @classmethod
    def f2py(cls, arg: int) -> Self:
        """As `fromhandle`, for the id ``arg``."""
        return cls.fromhandle(arg)

    def __reduce__(self) -> str | tuple[Any, ...]:
        from pkgutil import resolve_name

        from aiompi._util.pickles import PublicClass

        cls, constants = type(self), _constants(kind_of(type(self)))
        for name, constant in constants.items():
            if self is constant:
                return resolve_name, (f"aiompi:{name}",)
        if not self:
            is_ours = cls.__module__.partition(".")[0] == "aiompi"
            return PublicClass(cls.__name__) if is_ours else cls, ()
        for constant in constants.values():
            if self == constant:
                return cls, (constant,)
        raise ArgumentValueError(
            f"cannot serialize {self!r}; only a predefined or null {cls.__name__} can be pickled"
        )
