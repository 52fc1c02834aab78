"""The methods by which jobs start, connect to and disconnect from each other.

`aiompi.dynamic` implements them. It is a layer above this one, so the runtime passes it in.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from aiompi._util.coroutine import with_asyncio
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import Pending, Tag
from aiompi.comm.info import INFO_NULL, Info
from aiompi.core.context import Context

IntercommT = TypeVar("IntercommT")
Command = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class DynamicProcessCalls(Protocol):
    """The functions of `aiompi.dynamic` that communicators call."""

    def comm_spawn(
        self, context: Context, name: str, app: Sequence[Any], root: Any, errcodes: Any, tag: Tag
    ) -> Pending[Any]:
        """``Spawn`` or ``Spawn_multiple``, as ``name`` says."""

    def comm_connect(
        self, context: Context, name: str, port: Any, info: Any, root: Any, pickle: Any, tag: Tag
    ) -> Pending[Any]:
        """``Accept`` or ``Connect``, as ``name`` says."""

    def comm_disconnect(self, handle: CommBase, tag: Tag) -> Pending[None]:
        """``Disconnect``."""

    def comm_join(self, fd: Any) -> Pending[Any]:
        """``Join``."""

    def export_credentials(self, context: Context, call: str) -> list[list[Any]]:
        """What another job needs to reach the members of ``context``."""

    def import_credentials(
        self, context: Context, call: str, exported: list[list[Any]], without_pickle: Iterable[int]
    ) -> None:
        """Make the processes that `export_credentials` described reachable."""


class DynamicLayer:
    """`aiompi.runtime.wiring` sets ``load``. It imports the layer, which few programs need."""

    load: ClassVar[Callable[[], DynamicProcessCalls]]


class CommJobs(CommBase):
    """The methods of every communicator that concern other jobs."""

    def Disconnect(self, *, tag: Tag = 0) -> Pending[None]:
        """Finish this communicator's sends, and free it. Collective over both groups.

        Connections to other jobs close, unless another communicator needs them. Messages that were
        not received are dropped and logged. A rank that has already left its job is no error.

        Args:
            tag: Separates this call from concurrent collectives on the communicator.

        Raises:
            ValueError: This is ``COMM_WORLD`` or ``COMM_SELF``.
            ProcFailedError: A member died. The communicator is freed all the same.

        If cancelled before all ranks have called, the communicator stays usable. After that the
        disconnection goes on in the background.
        """
        self._live()
        return DynamicLayer.load().comm_disconnect(self, tag)


class IntracommJobs(CommBase, Generic[IntercommT]):
    """The collectives that create an intercommunicator with the processes of another job."""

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
    ) -> Pending[IntercommT]:
        """Start a new job, and wait until its ranks have joined. Collective.

        Only the root reads ``command``, ``args``, ``maxprocs`` and ``info``. The new ranks get the
        other end from `Comm.Get_parent`. They inherit the root's environment, settings, standard
        output and standard error. When the root leaves, it waits for the spawned job to end. If the
        root dies, the spawned job is killed. On other hosts the ranks get only the variables that
        the launcher would pass there, and those of ``env``.

        Args:
            command: An executable, or a ``.py`` file that this Python runs. It is looked up in
                ``path``, on ``PATH``, and then in the working directory.
            args: The arguments of the command.
            maxprocs: The number of ranks to start.
            info: May have these keys. ``wdir``: the working directory. ``path``: more directories
                to search. ``env``: ``NAME=value``, one on each line. ``on_failure``: ``abort`` or
                ``continue``, as the launcher's flag. ``timeout``: seconds to wait for the join.
                ``host`` or ``hostfile``: where to start the ranks, as the launcher's ``--hosts``
                and ``--hostfile``; by default on the root's host. ``rsh``: as its ``--rsh``.
            root: The rank that starts the job.
            errcodes: A list that is filled with ``SUCCESS``, once for each new rank.
            tag: Separates this call from concurrent collectives on the communicator.

        Returns:
            An intercommunicator whose remote group is the new job.

        Raises:
            MPIError: Of class ``ERR_SPAWN``, on every rank, if the command is not found, or the job
                ends or times out before it has joined.
            MPIError: In a simulation, which has only one job.

        If cancelled on any rank, the call fails on the others, and the new processes are stopped.
        """
        context, app = self._live(), (command, args, maxprocs, info)
        return with_asyncio(
            DynamicLayer.load().comm_spawn(context, "Spawn", app, root, errcodes, tag)
        )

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
    ) -> Pending[IntercommT]:
        """Like `Spawn`, but start several commands as one job. Collective.

        Ranks are numbered in the order of the commands. The attribute ``APPNUM`` of ``COMM_WORLD``
        tells a new rank the index of its command.

        Args:
            command: The commands.
            args: A list of arguments for each command, or None.
            maxprocs: The number of ranks for each command, or one number for all. None means 1.
            info: An `Info` for each command, or one for all. See `Spawn` for the keys.
            root: The rank that starts the job.
            errcodes: A list that is filled with one list of error codes for each command.
            tag: Separates this call from concurrent collectives on the communicator.

        Returns:
            An intercommunicator whose remote group is the new job.

        If cancelled on any rank, the call fails on the others, and the new processes are stopped.
        """
        context, apps = self._live(), (command, args, maxprocs, info)
        return with_asyncio(
            DynamicLayer.load().comm_spawn(context, "Spawn_multiple", apps, root, errcodes, tag)
        )

    def Accept(
        self,
        port_name: str,
        info: Info = INFO_NULL,
        root: int = 0,
        *,
        allow_pickle: bool = True,
        tag: Tag = 0,
    ) -> Pending[IntercommT]:
        """Wait for the next `Connect` to a port that the root has opened. Collective.

        Clients are accepted in the order of their arrival. One that does not answer promptly keeps
        its place, and does not delay the others.

        Args:
            port_name: What `Open_port` returned on the root. Only the root reads it.
            info: May have a ``timeout`` in seconds, and the ``secret`` that `Open_port` was given.
                Only the root reads it.
            root: The rank that owns the port.
            allow_pickle: If false, this rank neither sends nor loads pickles in any communicator
                that has those processes as members.
            tag: Separates this call from concurrent collectives on the communicator.

        Returns:
            An intercommunicator whose remote group is the group that called `Connect`.

        Raises:
            MPIError: Of class ``ERR_PORT``, on every rank, if the port is not open on the root, is
                closed during the wait, or the timeout passes.
            MPIError: In a simulation, which has only one job.

        If cancelled on any rank, the call fails on the others of its group. Clients that are still
        waiting stay for the next `Accept`.
        """
        context = self._live()
        return with_asyncio(
            DynamicLayer.load().comm_connect(
                context, "Accept", port_name, info, root, allow_pickle, tag
            )
        )

    def Connect(
        self,
        port_name: str,
        info: Info = INFO_NULL,
        root: int = 0,
        *,
        allow_pickle: bool = True,
        tag: Tag = 0,
    ) -> Pending[IntercommT]:
        """Connect to a port, and wait until its owner calls `Accept`. Collective.

        Both jobs must run the same version of aiompi. If they are on different hosts, set
        ``AIOMPI_INTERFACE`` in both, for example to ``all``. A communicator of one rank may also
        connect to a port at which that rank accepts.

        Args:
            port_name: What `Open_port` or `Lookup_name` returned. Only the root reads it.
            info: May have a ``timeout`` in seconds, and the ``secret`` of a port whose name holds
                none. That defaults to ``AIOMPI_SECRET``. Only the root reads it.
            root: The rank that connects to the port.
            allow_pickle: As for `Accept`.
            tag: Separates this call from concurrent collectives on the communicator.

        Returns:
            An intercommunicator whose remote group is the group that called `Accept`.

        Raises:
            MPIError: Of class ``ERR_PORT``, on every rank, if the name is wrong, the port is closed
                or unreachable, or the timeout passes.
            MPIError: In a simulation, which has only one job.

        If cancelled on any rank, the call fails on the others of its group, and leaves no
        connection behind.
        """
        context = self._live()
        return with_asyncio(
            DynamicLayer.load().comm_connect(
                context, "Connect", port_name, info, root, allow_pickle, tag
            )
        )
