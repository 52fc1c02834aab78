"""`Comm` and its subclasses, assembled from their facets, and the predefined communicators."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from aiompi import bootstrap
from aiompi._util.arguments import integer
from aiompi.comm import intercomm, split
from aiompi.comm.attributes import CommAttributes, topology_of
from aiompi.comm.base import ORDINARY, SELF, WORLD, CommBase, current_rank, simulated_rank
from aiompi.comm.block_collectives import CommBlocks
from aiompi.comm.buffered import CommBuffered
from aiompi.comm.collectives import CommCollectives
from aiompi.comm.constructors import Made, Tag, checking_groups, handle_on, refer
from aiompi.comm.dup import CommDuplicating
from aiompi.comm.errhandlers import ERRORS_RETURN, Errhandler, check_errhandler
from aiompi.comm.faults import CommFaults
from aiompi.comm.group import Group, group_of
from aiompi.comm.info import INFO_NULL, Info
from aiompi.comm.jobs import PARENT_VARIABLE, CommJobs, IntracommJobs
from aiompi.comm.persistent import CommPersistent
from aiompi.comm.probes import CommProbes
from aiompi.comm.receives import CommReceives
from aiompi.comm.scans import CommScans
from aiompi.comm.sendrecv import CommExchanges
from aiompi.comm.sends import CommSends
from aiompi.comm.topology import create
from aiompi.comm.topology.cartesian import CART, Grid, checked_grid
from aiompi.comm.topology.graph import DIST_GRAPH, GRAPH, checked_graph
from aiompi.comm.topology.neighbor_collectives import CommNeighbours
from aiompi.comm.topology.queries import (
    DistributedGraphQueries,
    GraphQueries,
    GridQueries,
    TopologyQueries,
    shape_of,
)
from aiompi.comm.unsupported import CommUnsupported
from aiompi.core.constants import UNDEFINED
from aiompi.core.rank import Rank
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

Ints = Sequence[int]


class Comm(
    CommSends,
    CommReceives,
    CommCollectives,
    CommBlocks,
    CommExchanges,
    CommProbes,
    CommBuffered,
    CommPersistent,
    CommFaults,
    CommJobs,
    CommDuplicating,
    CommAttributes,
    CommUnsupported,
):
    """A group of ranks with a message space of its own.

    ``Comm()`` equals ``COMM_NULL``, and ``Comm(comm)`` is another handle on ``comm``. A constructor
    gives a null handle to a rank that it leaves out. `CommDuplicating` says how they are cancelled.
    """

    def __init__(self, comm: "Comm | None" = None) -> None:
        name = type(self).__name__
        if comm is not None and not isinstance(comm, Comm):
            raise ArgumentTypeError(f"{name}: comm is {comm!r}; give a Comm", ErrorClass.COMM)
        if comm and not self._suits(comm):
            raise ArgumentTypeError(
                f"{name}: {comm!r} is another kind of communicator", ErrorClass.COMM
            )
        super().__init__(comm)
        refer(self, self._context)

    @staticmethod
    def _suits(comm: "Comm") -> bool:
        """Whether a handle of this class can stand for ``comm``."""
        return True

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        """The intercommunicator to the group that started this job with ``Spawn``.

        It is null if the job was not spawned, and after the communicator has been freed.

        Raises:
            MPIError: This rank was spawned, and has not joined its job yet.
        """
        if os.environ.get(PARENT_VARIABLE):
            COMM_WORLD._known()  # raises; a null result would say that the job was not spawned
        rank = current_rank()
        return handle_on(rank and rank.contexts.parent, Intercomm)

    def __bool__(self) -> bool:
        return self._role != ORDINARY or self._find() is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CommBase):
            return NotImplemented
        context = self._find()
        return context is other._find() and (context is not None or self._role == other._role)

    def __hash__(self) -> int:
        # `Free` leaves it alone, so that a freed handle can still be taken out of a set.
        return self._role or id(self._context) >> 4

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.size}" if self else "null"
        return f"<aiompi.{type(self).__name__} {place}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self and self._role == ORDINARY:
            raise ArgumentValueError(
                f"cannot serialize {self!r}; only predefined and null communicators can be pickled",
                ErrorClass.COMM,
            )
        name = ("COMM_NULL", "COMM_WORLD", "COMM_SELF")[self._role]
        original = globals()[name]
        return name if self is original else (type(self), (original,))

    def free(self) -> None:
        """As `Free`, but it takes any handle. A copy of a predefined one just becomes null."""
        if self._role == ORDINARY:
            super().free()
        elif self is not COMM_WORLD and self is not COMM_SELF:
            self._role, self._context = ORDINARY, None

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
        Rank.of(context).connections.route(peer)
        return peer.transport.name

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """End the whole job at once, with exit status ``errorcode``; or only the simulation."""
        errorcode = integer(errorcode, "Abort: errorcode")
        if (simulated := simulated_rank.get()) is not None:
            simulated.abort(errorcode)
        bootstrap.current().abort(errorcode)

    def Is_inter(self) -> bool:
        """Whether ranks in calls refer to a remote group."""
        return self._role == ORDINARY and self._known().both is not None

    def Is_intra(self) -> bool:
        """Whether ranks in calls refer to this communicator's own group."""
        return not self.Is_inter()

    def Get_topology(self) -> int:
        """``CART``, ``GRAPH``, ``DIST_GRAPH`` or ``UNDEFINED``."""
        topology = topology_of(self._known()) if self._role == ORDINARY else None
        return UNDEFINED if topology is None else topology.kind

    @property
    def is_inter(self) -> bool:
        """As `Is_inter`."""
        return self.Is_inter()

    @property
    def is_intra(self) -> bool:
        """As `Is_intra`."""
        return self.Is_intra()

    @property
    def topology(self) -> int:
        """As `Get_topology`."""
        return self.Get_topology()

    @property
    def is_topo(self) -> bool:
        """Whether it has a topology."""
        return self.Get_topology() != UNDEFINED

    def _plain_kind(self) -> Any:
        return Intercomm if self.Is_inter() else Intracomm

    def Split(self, color: int = 0, key: int = 0, *, tag: Tag = 0) -> Made["Comm"]:
        """The ranks that give this ``color``, in order of ``key`` and then of rank.

        ``UNDEFINED`` leaves a rank out. So does, in an intercommunicator, a colour that no remote
        rank gives.
        """
        return split.split(self._live(), color, key, tag, self._plain_kind())

    def Split_type(
        self, split_type: int, key: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made["Comm"]:
        """As `Split`, by hardware: with ``COMM_TYPE_SHARED``, the ranks of this host."""
        return split.split_type(self._live(), split_type, key, info, tag, self._plain_kind())

    def Create(self, group: Group, *, tag: Tag = 0) -> Made["Comm"]:
        """The members of ``group``, in its order. Every rank calls.

        Ranks may give different groups if those share no rank. In an intercommunicator, all ranks
        of a side give the same part of it.
        """
        return split.create(self._live(), group, tag, self._plain_kind())


class Intracomm(Comm, CommScans, IntracommJobs["Intercomm"]):
    """A communicator within one group. ``reorder`` is accepted, and ranks keep their order."""

    @staticmethod
    def _suits(comm: Comm) -> bool:
        return comm.Is_intra()

    if TYPE_CHECKING:

        def Split(self, color: int = 0, key: int = 0, *, tag: Tag = 0) -> Made["Intracomm"]: ...
        def Split_type(
            self, split_type: int, key: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
        ) -> Made["Intracomm"]: ...
        def Create(self, group: Group, *, tag: Tag = 0) -> Made["Intracomm"]: ...

    def Create_group(self, group: Group, tag: Tag = 0) -> Made["Intracomm"]:
        """As `Create`, but only the members of ``group`` need call. Others get null at once."""
        return split.create_group(self._live(), "Create_group", group, tag, None, Intracomm)

    @classmethod
    def Create_from_group(
        cls,
        group: Group,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Errhandler | None = None,
    ) -> Made[Self]:
        """As `Create_group`, without a parent. ``stringtag`` is the tag."""
        with checking_groups(world := COMM_WORLD._live()):
            check_errhandler(errhandler or ERRORS_RETURN)
        return split.create_group(world, "Create_from_group", group, stringtag, info, cls)

    def Create_intercomm(
        self, local_leader: int, peer_comm: "Intracomm", remote_leader: int, tag: Tag = 0
    ) -> Made["Intercomm"]:
        """Join this group to another one, which makes the same call with the same ``tag``.

        Only the leaders use ``peer_comm``, in which the other leader has rank ``remote_leader``.
        """
        context = self._live()
        return intercomm.create_intercomm(
            context, local_leader, peer_comm, remote_leader, tag, Intercomm
        )

    def Create_cart(
        self,
        dims: Ints,
        periods: Sequence[bool] | bool | None = None,
        reorder: bool = False,
        *,
        tag: Tag = 0,
    ) -> Made["Cartcomm"]:
        """Lay the first ranks out in a grid, whose dimensions wrap round where ``periods`` says."""
        return create.create_cart(self._live(), dims, periods, reorder, tag, Cartcomm)

    def Create_graph(
        self, index: Ints, edges: Ints, reorder: bool = False, *, tag: Tag = 0
    ) -> Made["Graphcomm"]:
        """Lay the first ranks out in a graph, which every rank gives whole.

        ``edges`` has each node's neighbours in turn, and ``index`` the running total of their
        numbers. A 0 at the start of ``index`` is skipped.
        """
        return create.create_graph(self._live(), index, edges, reorder, tag, Graphcomm)

    def Create_dist_graph_adjacent(
        self,
        sources: Ints,
        destinations: Ints,
        sourceweights: Ints | int | None = None,
        destweights: Ints | int | None = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
        *,
        tag: Tag = 0,
    ) -> Made["Distgraphcomm"]:
        """Make a directed graph, of which each rank gives the edges that end and begin at it."""
        neighbours, weights = (sources, destinations), (sourceweights, destweights)
        return create.create_adjacent(
            self._live(), neighbours, weights, info, reorder, tag, Distgraphcomm
        )

    def Create_dist_graph(
        self,
        sources: Ints,
        degrees: Ints,
        destinations: Ints,
        weights: Ints | int | None = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
        *,
        tag: Tag = 0,
    ) -> Made["Distgraphcomm"]:
        """Make a directed graph, of which any rank may give any edges.

        ``sources[i]`` has the next ``degrees[i]`` of ``destinations``. A rank's neighbours are in
        the order of the ranks that gave them.
        """
        description = (sources, degrees, destinations)
        return create.create_dist_graph(
            self._live(), description, weights, info, reorder, tag, Distgraphcomm
        )

    def Cart_map(self, dims: Ints, periods: Sequence[bool] | bool | None = None) -> int:
        """The rank that `Create_cart` would give this process, or ``UNDEFINED``."""
        lengths, _ = checked_grid("Cart_map", dims, periods, self.size)
        return self.rank if self.rank < math.prod(lengths) else UNDEFINED

    def Graph_map(self, index: Ints, edges: Ints) -> int:
        """The rank that `Create_graph` would give this process, or ``UNDEFINED``."""
        ends, _ = checked_graph("Graph_map", index, edges, self.size)
        return self.rank if self.rank < len(ends) else UNDEFINED


class Topocomm(Intracomm, TopologyQueries, CommNeighbours):
    """A communicator whose ranks have neighbours."""

    @staticmethod
    def _suits(comm: Comm) -> bool:
        return comm.is_topo


class Cartcomm(Topocomm, GridQueries):
    """A communicator whose ranks form a grid."""

    @staticmethod
    def _suits(comm: Comm) -> bool:
        return comm.topology == CART

    def Sub(self, remain_dims: Sequence[bool], *, tag: Tag = 0) -> Made["Cartcomm"]:
        """The grid of the ranks that differ from this one only in the dimensions that remain."""
        return create.sub(self._live(), shape_of(self, Grid), remain_dims, tag, Cartcomm)


class Graphcomm(Topocomm, GraphQueries):
    """A communicator whose ranks form a graph that all of them know."""

    @staticmethod
    def _suits(comm: Comm) -> bool:
        return comm.topology == GRAPH


class Distgraphcomm(Topocomm, DistributedGraphQueries):
    """A communicator whose ranks form a directed graph."""

    @staticmethod
    def _suits(comm: Comm) -> bool:
        return comm.topology == DIST_GRAPH


class Intercomm(Comm):
    """A communicator between two groups. ``rank`` and ``size`` are about the local one."""

    @staticmethod
    def _suits(comm: Comm) -> bool:
        return comm.Is_inter()

    if TYPE_CHECKING:

        def Split(self, color: int = 0, key: int = 0, *, tag: Tag = 0) -> Made["Intercomm"]: ...
        def Split_type(
            self, split_type: int, key: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
        ) -> Made["Intercomm"]: ...
        def Create(self, group: Group, *, tag: Tag = 0) -> Made["Intercomm"]: ...

    @classmethod
    def Create_from_groups(
        cls,
        local_group: Group,
        local_leader: int,
        remote_group: Group,
        remote_leader: int,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Errhandler | None = None,
    ) -> Made[Self]:
        """Join two groups, whose members all call. If either is empty, it gives null at once."""
        with checking_groups(world := COMM_WORLD._live()):
            check_errhandler(errhandler or ERRORS_RETURN)
        local, remote = (local_group, local_leader), (remote_group, remote_leader)
        return intercomm.create_from_groups(world, local, remote, stringtag, info, cls)

    def Get_remote_group(self) -> Group:
        """The other group."""
        return group_of(self._known().targets)

    def Get_remote_size(self) -> int:
        """The number of ranks in the other group."""
        return self._known().targets.size

    @property
    def remote_group(self) -> Group:
        """As `Get_remote_group`."""
        return self.Get_remote_group()

    @property
    def remote_size(self) -> int:
        """As `Get_remote_size`."""
        return self.Get_remote_size()

    def Merge(self, high: int = False, *, tag: Tag = 0) -> Made[Intracomm]:
        """One communicator of both groups, with the one that gives ``high`` after the other.

        If both give the same, the first is that whose rank 0 comes first in the world.
        """
        return intercomm.merge(self._live(), high, tag, Intracomm)


COMM_NULL = Comm()
COMM_WORLD, COMM_SELF = Intracomm(), Intracomm()
COMM_WORLD._role, COMM_SELF._role = WORLD, SELF
