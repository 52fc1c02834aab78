"""MPI's sessions: a library joins the job for itself, and makes communicators from process sets."""

import asyncio
from typing import Any, Self

from aiompi._util.arguments import below
from aiompi._util.handles import HandleMethods
from aiompi._util.introspection import make_entry_points
from aiompi.comm.base import simulated_rank
from aiompi.comm.buffered import SendBuffer
from aiompi.comm.environment import Query_thread
from aiompi.comm.errhandlers import Action, Errhandler, ErrhandlerMethods
from aiompi.comm.group import Group, group_of
from aiompi.comm.info import INFO_NULL, Info, hints_of
from aiompi.core.context import RankMap
from aiompi.core.rank import Rank
from aiompi.core.requests import Request
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.runtime import session as membership
from aiompi.runtime.entry import hold_job, release_job

PROCESS_SETS = ("mpi://WORLD", "mpi://SELF")
THREAD_LEVELS = [f"MPI_THREAD_{each}" for each in ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")]


class SessionState:
    """What the handles on one session share. ``job`` is None in a simulation."""

    def __init__(
        self, rank: Rank, job: membership.Session | None, errhandler: Action | None
    ) -> None:
        self.rank, self.job, self.errhandler = rank, job, errhandler
        self.send_buffer = SendBuffer()
        self.finalized = False


class Session(HandleMethods, ErrhandlerMethods):
    """One user of MPI in this process, such as a library. Make one with `Init`.

    A session offers the process sets ``mpi://WORLD`` and ``mpi://SELF``. Get the group of one from
    `Create_group`, and a communicator from `Intracomm.Create_from_group`.

    ``Session()`` equals ``SESSION_NULL``, and ``Session(session)`` is another handle on
    ``session``. A null session raises `ValueError` when it is used.
    """

    __module__ = "aiompi"

    def __init__(self, session: "Session | None" = None) -> None:
        if session is not None and not isinstance(session, Session):
            raise ArgumentTypeError(f"{session!r} is not a Session", ErrorClass.SESSION)
        self._state: SessionState | None = None if session is None else session._state

    def __bool__(self) -> bool:
        return self._state is not None and not self._state.finalized

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Session):
            return NotImplemented
        return self._state is other._state or not (self or other)

    def __hash__(self) -> int:
        return id(self._state) >> 4

    def __repr__(self) -> str:
        return f"<aiompi.Session {'open' if self else 'null'}>"

    def _open(self, call: str) -> SessionState:
        if self._state is None or self._state.finalized:
            raise ArgumentValueError(
                f"{call}: the session is SESSION_NULL, or was finalized", ErrorClass.SESSION
            )
        return self._state

    def _errhandler_holder(self, call: str) -> SessionState:
        return self._open(call)

    def _process_set(self, call: str, name: Any) -> RankMap:
        rank = self._open(call).rank
        if name not in PROCESS_SETS:
            raise ArgumentValueError(
                f"{call}: pset_name is {name!r}; give {' or '.join(PROCESS_SETS)}"
            )
        return (rank.world, rank.alone)[PROCESS_SETS.index(name)].rank_map

    @classmethod
    async def Init(cls, info: Info = INFO_NULL, errhandler: Errhandler | None = None) -> Self:
        """Open a session. If this rank is not in its job, it joins, and waits until every rank has.

        Args:
            info: Hints, which have no effect. `Get_info` tells what the session provides.
            errhandler: The session's error handler. None means ``ERRORS_RETURN``.

        Returns:
            The session.

        Raises:
            MPIError: As for `join`.

        If cancelled, no session is open.
        """
        hints_of(info, "Session.Init: info")
        given = errhandler is not None and errhandler != Errhandler()
        action = cls._prepare_errhandler(errhandler, "Session.Init") if given else None
        await asyncio.sleep(0)
        session, rank = cls.__new__(cls), simulated_rank.get()
        job = None if rank else await hold_job()
        session._state = SessionState(rank if job is None else job.rank, job, action)
        return session

    async def Finalize(self) -> None:
        """Flush the session's buffer, and make every handle on the session null.

        The rank then leaves its job, as by `leave`, unless another session is open or the program
        has joined in another way.

        If cancelled during the flush, the session stays open. After that it acts as `leave` does.
        """
        await self._open("Finalize").send_buffer.detach()
        state = self._open("Finalize")
        state.finalized = True
        if state.job is not None:
            await release_job(state.job)

    async def free(self) -> None:
        """As `Finalize`, but a null handle is no error.

        If cancelled, it acts as `Finalize` does.
        """
        await (self.Finalize() if self else asyncio.sleep(0))

    def Get_info(self) -> Info:
        """Return a new `Info` with the ``thread_level`` and the kinds of memory that calls take."""
        self._open("Get_info")
        level = THREAD_LEVELS[Query_thread()]
        return Info.Create({"thread_level": level, "mpi_memory_alloc_kinds": "mpi,system"})

    def Get_num_psets(self, info: Info = INFO_NULL) -> int:
        """Return the number of process sets. ``info`` has no effect."""
        self._open("Get_num_psets")
        hints_of(info, "Get_num_psets: info")
        return len(PROCESS_SETS)

    def Get_nth_pset(self, n: int, info: Info = INFO_NULL) -> str:
        """Return the name of process set number ``n``, counted from 0. ``info`` has no effect."""
        return PROCESS_SETS[below(self.Get_num_psets(info), n, "Get_nth_pset: n", ErrorClass.ARG)]

    def Get_pset_info(self, pset_name: str) -> Info:
        """Return a new `Info` whose ``mpi_size`` is the size of the process set ``pset_name``."""
        return Info.Create({"mpi_size": str(self._process_set("Get_pset_info", pset_name).size)})

    def Create_group(self, pset_name: str) -> Group:
        """Return the group of the process set ``pset_name``.

        Raises:
            ValueError: There is no process set of that name.
        """
        return group_of(self._process_set("Create_group", pset_name), self._state)

    def Attach_buffer(self, buf: Any) -> None:
        """As `Comm.Attach_buffer`, for the session's communicators that have no ``buf`` of theirs.

        Those are the communicators made from its groups, and the ones made from these.
        """
        self._open("Attach_buffer").send_buffer.attach(buf)

    async def Detach_buffer(self) -> Any:
        """`Flush_buffer`, then remove the limit, and return what was attached.

        If cancelled, the sends go on and the buffer stays attached.
        """
        return await self._open("Detach_buffer").send_buffer.detach()

    async def Flush_buffer(self) -> None:
        """Wait until the sends that are now in this session's buffer have left.

        If cancelled, the sends go on.
        """
        await self._open("Flush_buffer").send_buffer.flush()

    async def Iflush_buffer(self) -> Request:
        """Start a `Flush_buffer`, and return a `Request` whose result is None.

        If cancelled, the sends go on.
        """
        return await self._open("Iflush_buffer").send_buffer.start_flush()


make_entry_points(Session)
SESSION_NULL = Session()
