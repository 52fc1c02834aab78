"""What a program attaches to a `Comm`: a name, hints and cached attributes. All of it is local."""

from collections.abc import Callable
from typing import Any

from aiompi._util.arguments import integer
from aiompi._util.keyvals import Attributes, Callback, Keyvals, copy_all, delete_all
from aiompi.comm.base import ORDINARY, CommBase
from aiompi.comm.info import Info, hints_of, text
from aiompi.comm.properties import properties_of
from aiompi.core.constants import ANY_SOURCE, MAX_TAG
from aiompi.core.context import Context
from aiompi.errors import ErrorClass, last_used_code

MAX_OBJECT_NAME = 128

TAG_UB, IO, WTIME_IS_GLOBAL, UNIVERSE_SIZE, APPNUM, LASTUSEDCODE = range(1, 7)

PREDEFINED: dict[int, Callable[[CommBase], int]] = {
    TAG_UB: lambda comm: MAX_TAG,
    IO: lambda comm: ANY_SOURCE,
    WTIME_IS_GLOBAL: lambda comm: int(len(set(comm._known().owner.world.roster.hosts())) == 1),
    UNIVERSE_SIZE: lambda comm: comm._known().owner.size,
    APPNUM: lambda comm: comm._known().owner.appnum,
    LASTUSEDCODE: lambda comm: last_used_code(),
}

keyvals = Keyvals("Comm", PREDEFINED)


def attributes_of(context: Context) -> Attributes:
    """The attributes of a communicator. Its handles hold them, if it can be dropped."""
    holder: Any = (context.handles and context.handles()) or properties_of(context)
    attributes: Attributes = holder.attributes
    return attributes


def copy_attributes(comm: CommBase, original: Context, duplicate: Context) -> None:
    """Give ``duplicate`` what the copy callbacks make of the attributes of ``comm``."""
    copy_all(comm, attributes_of(original), attributes_of(duplicate))


def delete_attributes(comm: CommBase, context: Context) -> None:
    """Remove all attributes, the newest first."""
    delete_all(comm, attributes_of(context))


class CommAttributes(CommBase):
    """Every handle on a communicator sees the same name, hints and attributes."""

    _shared: object = None
    """Lives as long as any handle on the communicator."""

    def Get_name(self) -> str:
        """The name that `Set_name` gave on this rank. Only predefined ones start with a name."""
        context = self._find()
        if context is None:
            return ("MPI_COMM_NULL", "MPI_COMM_WORLD", "MPI_COMM_SELF")[self._role]
        name = properties_of(context).name
        return ("", "MPI_COMM_WORLD", "MPI_COMM_SELF")[self._role] if name is None else name

    def Set_name(self, name: str) -> None:
        """Name the communicator on this rank. As in MPI, a long name is cut short."""
        whole = text(name, "Set_name: name", 1 << 62, ErrorClass.ARG)
        properties_of(self._known()).name = whole[: MAX_OBJECT_NAME - 1]

    @property
    def name(self) -> str:
        """As `Get_name` and `Set_name`."""
        return self.Get_name()

    @name.setter
    def name(self, name: str) -> None:
        self.Set_name(name)

    def Get_info(self) -> Info:
        """A new `Info` with this communicator's hints."""
        return Info.Create(properties_of(self._known()).hints)

    def Set_info(self, info: Info) -> None:
        """Add to the hints, or replace some. They are kept, and change no behaviour."""
        properties_of(self._known()).hints.update(hints_of(info, "Set_info: info"))

    @property
    def info(self) -> Info:
        """As `Get_info` and `Set_info`."""
        return self.Get_info()

    @info.setter
    def info(self, info: Info) -> None:
        self.Set_info(info)

    @classmethod
    def Create_keyval(
        cls,
        copy_fn: Callback | bool | None = None,
        delete_fn: Callback | None = None,
        nopython: bool = False,
    ) -> int:
        """A new key for attributes. Both callbacks are plain functions of (comm, keyval, value).

        A duplicate gets what ``copy_fn`` returns, unless that is ``NotImplemented``; ``True``
        stands for the same value. ``delete_fn`` runs when a value is replaced or deleted, or its
        communicator is freed. ``nopython`` has no effect.
        """
        return keyvals.create(copy_fn, delete_fn)

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        """Give up a key, and return ``KEYVAL_INVALID``. Attributes that are set keep working."""
        return keyvals.free(keyval)

    def Get_attr(self, keyval: int) -> Any:
        """The value that is set for ``keyval``, or None. ``TAG_UB`` needs no join."""
        predefined = PREDEFINED.get(integer(keyval, "Get_attr: keyval", ErrorClass.KEYVAL))
        if predefined is not None and (self._role != ORDINARY or self._find() is not None):
            return predefined(self)
        return keyvals.get(attributes_of(self._known()), keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        """Keep ``attrval`` under ``keyval``, once any old value has been deleted."""
        keyvals.set(self, attributes_of(self._known()), keyval, attrval)

    def Delete_attr(self, keyval: int) -> None:
        """Delete the value for ``keyval``, if there is one."""
        keyvals.delete(self, attributes_of(self._known()), keyval)
