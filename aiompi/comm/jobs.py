"""The methods by which jobs start, join and leave each other. Their code loads on first use."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aiompi.comm.base import CommBase, current_rank
from aiompi.comm.constructors import Made, Tag, handle_on
from aiompi.comm.info import INFO_NULL, Info

if TYPE_CHECKING:
    from aiompi.comm.communicator import Intercomm

Command = str | bytes | os.PathLike[str] | os.PathLike[bytes]
PARENT_VARIABLE = "_AIOMPI_PARENT"
"""Set for a spawned rank until it joins: its process group, its command's number, and a port."""


class CommJobs(CommBase):
    """What any communicator has to do with other jobs."""

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        """The other end of the ``Spawn`` that started this job. Null if none did, or once freed."""
        from aiompi.comm.communicator import COMM_WORLD, Intercomm

        if os.environ.get(PARENT_VARIABLE):
            COMM_WORLD._known()  # says how to join: null would tell a child that it is none
        guests = getattr(current_rank(), "guests", None)
        return handle_on(guests and guests.parent, Intercomm)

    def Disconnect(self, *, tag: Tag = 0) -> Made[None]:
        """Finish this communicator's sends, and free it. Every rank of both groups calls.

        Connections to other jobs close, unless another communicator needs them. Messages that
        were not received are dropped and logged. A rank that has left is no error; after one that
        died it raises `ProcFailedError`, and the communicator is freed all the same. If it is
        cancelled while ranks have yet to call, the communicator stays.
        """
        from aiompi.dynamic.disconnect import disconnect

        return disconnect(self, tag)


class IntracommJobs(CommBase):
    """Collectives that give an intercommunicator with other processes.

    Only ``root`` reads the arguments that say with whom. Cancelling one on any rank fails it on
    the others, and leaves no process or connection behind.
    """

    def Spawn(
        self,
        command: Command,
        args: Sequence[Command] | None = None,
        maxprocs: int = 1,
        info: Info = INFO_NULL,
        root: int = 0,
        errcodes: list[int] | None = None,
        *,
        tag: Tag = 0,
    ) -> Made["Intercomm"]:
        """Start ``maxprocs`` ranks of a new job on the root's host, and wait until they join it.

        ``info`` may have ``wdir``, ``path``, ``env``, ``on_failure`` and ``timeout``. The root's
        leave waits for the job to end, and its death ends the job.
        """
        from aiompi.dynamic.spawn import spawn

        return spawn(self._live(), (command, args, maxprocs, info), root, errcodes, tag)

    def Spawn_multiple(
        self,
        command: Sequence[Command],
        args: Sequence[Sequence[Command] | None] | None = None,
        maxprocs: Sequence[int] | int | None = None,
        info: Sequence[Info] | Info = INFO_NULL,
        root: int = 0,
        errcodes: list[list[int]] | None = None,
        *,
        tag: Tag = 0,
    ) -> Made["Intercomm"]:
        """As `Spawn`, with several commands in one job. ``APPNUM`` tells a rank which is its."""
        from aiompi.dynamic.spawn import spawn_multiple

        return spawn_multiple(self._live(), (command, args, maxprocs, info), root, errcodes, tag)

    def Accept(
        self,
        port_name: str,
        info: Info = INFO_NULL,
        root: int = 0,
        *,
        allow_pickle: bool = True,
        tag: Tag = 0,
    ) -> Made["Intercomm"]:
        """Wait for the next `Connect` to a port that the root has opened.

        ``info`` may have a ``timeout`` in seconds. ``allow_pickle=False`` refuses pickle, both
        ways, in every communicator that this rank makes with those processes.
        """
        from aiompi.dynamic.connect import accept

        return accept(self._live(), port_name, info, root, allow_pickle, tag)

    def Connect(
        self,
        port_name: str,
        info: Info = INFO_NULL,
        root: int = 0,
        *,
        allow_pickle: bool = True,
        tag: Tag = 0,
    ) -> Made["Intercomm"]:
        """Wait until the port's owner calls `Accept`, which explains the other arguments.

        A port that is closed, or a wrong name, raises an `MPIError` of class ``ERR_PORT`` at once.
        """
        from aiompi.dynamic.connect import connect

        return connect(self._live(), port_name, info, root, allow_pickle, tag)
