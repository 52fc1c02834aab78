"""`Comm`, assembled from its facets, and the predefined communicators."""

from typing import NoReturn

from aiompi import bootstrap
from aiompi.comm.buffered import CommBuffered
from aiompi.comm.collectives import CommCollectives
from aiompi.comm.exchanges import CommExchanges
from aiompi.comm.facet import ORDINARY, SELF, WORLD, Facet, simulated_rank
from aiompi.comm.faults import CommFaults
from aiompi.comm.persistent import CommPersistent
from aiompi.comm.probes import CommProbes
from aiompi.comm.receives import CommReceives
from aiompi.comm.sends import CommSends
from aiompi.comm.unsupported import CommUnsupported
from aiompi.errors import ArgumentValueError, ErrorClass, UnsupportedError


class Errhandler:
    """An error handler's name. Errors are always exceptions, as under ``ERRORS_RETURN``."""

    def __init__(self, name: str = "ERRHANDLER_NULL") -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"aiompi.{self._name}"

    def __bool__(self) -> bool:
        return self._name != "ERRHANDLER_NULL"

    def Free(self) -> None:
        """Nothing to do: all handlers are predefined."""


ERRHANDLER_NULL = Errhandler()
ERRORS_RETURN = Errhandler("ERRORS_RETURN")
ERRORS_ABORT = Errhandler("ERRORS_ABORT")
ERRORS_ARE_FATAL = Errhandler("ERRORS_ARE_FATAL")


class Comm(
    CommSends,
    CommReceives,
    CommCollectives,
    CommExchanges,
    CommProbes,
    CommBuffered,
    CommPersistent,
    CommFaults,
    CommUnsupported,
):
    """A group of ranks with a message space of its own. ``Comm()`` equals ``COMM_NULL``."""

    def __bool__(self) -> bool:
        return self._role != ORDINARY or self._context is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Facet):
            return NotImplemented
        context = self._find()
        return context is other._find() and (context is not None or self._role == other._role)

    def __hash__(self) -> int:
        return self._role or id(self._context) >> 4

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.size}" if self else "null"
        return f"<aiompi.{type(self).__name__} {place}>"

    def _place(self) -> tuple[int, int]:
        if self._role != ORDINARY and self._find() is None:
            return bootstrap.identity() if self._role == WORLD else (0, 1)
        context = self._known()
        return context.rank, context.size

    @property
    def rank(self) -> int:
        """This process's rank. It can be read before joining, and from any thread."""
        return self._place()[0]

    @property
    def size(self) -> int:
        """The number of ranks. It can be read before joining, and from any thread."""
        return self._place()[1]

    def Get_rank(self) -> int:
        """As `rank`."""
        return self.rank

    def Get_size(self) -> int:
        """As `size`."""
        return self.size

    def transport(self, rank: int) -> str:
        """The name of the transport that reaches ``rank``. It opens no connection."""
        context = self._live()
        number = context.check_rank("transport", "rank", rank, False)
        if number < 0:
            raise ArgumentValueError("PROC_NULL has no transport", ErrorClass.RANK)
        peer = context.targets.peer(number)
        context.owner.route(peer)
        return peer.transport.name

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """End the whole job at once, with exit status ``errorcode``; or only the simulation."""
        if (simulated := simulated_rank.get()) is not None:
            simulated.abort(errorcode)
        bootstrap.current().abort(errorcode)

    def Get_errhandler(self) -> Errhandler:
        """``ERRORS_RETURN``."""
        return ERRORS_RETURN

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """Accept ``ERRORS_RETURN``, and refuse every other handler."""
        if errhandler is not ERRORS_RETURN:
            raise UnsupportedError(
                f"errors are always exceptions: give ERRORS_RETURN, not {errhandler!r}"
            )


class Intracomm(Comm):
    """A communicator within one group."""


COMM_NULL = Comm()
COMM_WORLD, COMM_SELF = Intracomm(), Intracomm()
COMM_WORLD._role, COMM_SELF._role = WORLD, SELF
