"""`Comm` and its subclasses, assembled from mixins, and the predefined communicators."""

import importlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from aiompi._util.arguments import integer
from aiompi._util.coroutine import with_asyncio
from aiompi._util.handles import HandleMethods
from aiompi.bootstrap.environment import PARENT_VARIABLE
from aiompi.comm.attributes import CommAttributes, topology_of
from aiompi.comm.base import ORDINARY, SELF, WORLD, CommBase, current_rank
from aiompi.comm.block_collectives import CommBlocks
from aiompi.comm.buffered import CommBuffered
from aiompi.comm.collectives import CommCollectives
from aiompi.comm.constructors import Pending, Tag, bind_handle, new_handle
from aiompi.comm.dup import CommDup
from aiompi.comm.errhandlers import Action, Errhandler, abort_job
from aiompi.comm.faults import CommFaults
from aiompi.comm.group import Group, group_of
from aiompi.comm.info import INFO_NULL, Info
from aiompi.comm.jobs import CommJobs, DynamicLayer, IntracommJobs
from aiompi.comm.persistent import CommPersistent
from aiompi.comm.persistent_methods import (
    CommPartitioned,
    CommPersistentCollectives,
    CommPersistentNeighbours,
    CommPersistentScans,
)
from aiompi.comm.point_to_point import CommPointToPoint
from aiompi.comm.probes import CommProbes
from aiompi.comm.queries import CommQueries, GridQueries
from aiompi.comm.scans import CommScans
from aiompi.comm.sendrecv import CommSendrecv
from aiompi.comm.topology.neighbor_collectives import CommNeighbours
from aiompi.comm.topology.queries import (
    DistributedGraphQueries,
    GraphQueries,
    TopologyQueries,
)
from aiompi.core.constants import CART, DIST_GRAPH, GRAPH, UNDEFINED
from aiompi.core.rank import Rank
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MPIError,
)


class LazyModule:
    """Stands for a module of this package, which is imported when one of its names is used."""

    def __init__(self, name: str) -> None:
        self._name = f"{__package__}.{name}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = vars(self)[name] = getattr(importlib.import_module(self._name), name)
        return value


if TYPE_CHECKING:
    from aiompi.comm import intercomm, split, subgroups
    from aiompi.comm.topology import cartesian, create, graph
else:  # every rank would pay for their memory
    intercomm, split = LazyModule("intercomm"), LazyModule("split")
    subgroups = LazyModule("subgroups")
    create, graph = LazyModule("topology.create"), LazyModule("topology.graph")
    cartesian = LazyModule("topology.cartesian")


Ints = Sequence[int]


class Comm(
    CommQueries,
    CommPointToPoint,
    CommCollectives,
    CommBlocks,
    CommSendrecv,
    CommProbes,
    CommBuffered,
    CommPersistent,
    CommPartitioned,
    CommPersistentCollectives,
    CommFaults,
    CommJobs,
    CommDup,
    CommAttributes,
    HandleMethods,
):
    """A group of ranks with a message space of its own.

    Lower-case methods such as `send` carry Python objects. Capitalised methods such as `Send` carry
    the memory of a buffer into a buffer that the receiver provides. `send` goes with `recv`, and
    `Send` with `Recv`.

    **Objects.** An object arrives equal and of the same type, as after a round trip through pickle,
    and a receive needs no size.

    - msgpack carries exactly None, bool, int, float, complex, str, bytes, bytearray, list, tuple,
      dict, set, frozenset and numpy's numbers.
    - numpy arrays of numbers, strings, dates and plain records travel beside the msgpack. They
      arrive writable, and keep Fortran order.
    - Anything else follows the rules of pickle: subclasses, other dtypes and cycles. Unpickling
      runs code that the sender chose; ``allow_pickle=False`` on `run`, `world` or `join` refuses
      pickle in both directions. ``MPI.pickle`` chooses another serializer.

    Long arrays and strings move in slices, so other tasks keep running. The rest of an object
    is encoded in one step of the event loop, and decoded in one. `isend` and the other request
    forms copy the object. `send`, `sendrecv` and awaited collectives don't: no other task may
    change its arrays and bytearrays until the call returns. An object that can't be pickled raises
    `TypeError` at the sender. One that can't be unpickled is consumed, and raises `MPIError` at the
    receiver.

    **Buffer specs.** A buffer is anything with the buffer protocol, a numpy array without Python
    objects in it, a DLPack tensor in host memory, or a CUDA array. Sliced, reversed, broadcast,
    unaligned and memory-mapped arrays all work, and are packed in slices as they move. A receive
    buffer must be writable, and its elements must not overlap. Don't change a send's buffer, or use
    a receive's, until the operation is complete. A buffer spec is one of:

    - ``buf``: all of it, with its own element type.
    - ``[buf, datatype]``: all of it, as a `Datatype` or a type code such as ``"d"``.
    - ``[buf, count]`` or ``[buf, count, datatype]``: the first ``count`` elements.
    - ``[buf, count, offset, datatype]`` or ``[buf, (count, offset), datatype]``: ``count`` elements
      from element ``offset`` on.

    A message may be shorter than the receive buffer, and its `Status` gives the length. A longer
    message raises `TruncateError`, and writes nothing.

    **Element types.** If the two sides' elements differ in kind or width, the receiver raises
    `MismatchError` and writes nothing. Records match if they have the same types in the same order,
    whatever their names, padding or byte order. ``BYTE``, ``PACKED``, bytes and bytearray match any
    buffer; a ``uint8`` array does not. A datatype in the spec replaces the array's own, but an
    arithmetic reduction raises `TypeError` if that would read floats as integers, integers as
    floats, or numbers of another width.

    **Layouts.** Between two bare arrays of the same shape, element ``[i, j]`` arrives at ``[i,
    j]``, whatever each side's order, strides or byte order. With different shapes, or with a count
    or a datatype in the spec, a contiguous array is read in memory order and a strided view in
    index order. Byte order is converted unless one side is ``BYTE``. A datatype with gaps can't be
    used on a view with gaps, unless its items are the view's own.

    **Blocks of collectives.** In a gather, scatter, all-to-all or reduce-scatter of bare arrays,
    the blocks lie along the first or the last axis, whichever gives the other side's shape. For
    four blocks of shape ``(2, 3)``, the whole may be ``(4, 2, 3)``, ``(8, 3)``, ``(2, 3, 4)`` or
    ``(2, 12)``. If both axes fit, the slowest in memory is used. If neither fits, or the spec has a
    count or a datatype, blocks are in memory order. A ``v`` form follows the axis rule if its
    counts and displacements are whole rows or columns of the array's own type. If the shapes leave
    it unclear where an element belongs, the call raises `MismatchError`.

    **Constructors** are collectives. Calls with different tags are independent, so concurrent tasks
    can make communicators from one parent. A rank that is left out gets a null handle, which is
    false and equals ``COMM_NULL``. A bad argument raises a `ValueError` or `TypeError` on its rank,
    and an `MPIError` with the same text on the others. Arguments that differ where they must be
    equal raise `MismatchError` on every rank. The parent stays usable.

    **Handles.** ``Comm()`` equals ``COMM_NULL``, and ``Comm(comm)`` is another handle on ``comm``.
    A subclass such as ``Cartcomm(comm)`` raises `TypeError` for another kind of communicator.
    ``==`` tells whether two handles refer to one communicator. Only predefined and null
    communicators can be pickled.

    **Predefined attributes**, for `Get_attr`:

    - ``TAG_UB``: the largest tag, 2**63 - 1.
    - ``WTIME_IS_GLOBAL``: 1 if the job is on one host, or else 0.
    - ``UNIVERSE_SIZE``: the size of ``COMM_WORLD``.
    - ``IO``: ``ANY_SOURCE``.
    - ``APPNUM``: which command of the launcher or of `Intracomm.Spawn_multiple` this rank runs.
    - ``LASTUSEDCODE``: the largest error code.
    """

    __module__ = "aiompi"

    def __init__(self, comm: "Comm | None" = None) -> None:
        name = type(self).__name__
        if comm is not None and not isinstance(comm, Comm):
            raise ArgumentTypeError(f"{name}: comm is {comm!r}; give a Comm", ErrorClass.COMM)
        if comm and not self._accepts(comm):
            raise ArgumentTypeError(
                f"{name}: {comm!r} is another kind of communicator", ErrorClass.COMM
            )
        super().__init__(comm)
        bind_handle(self, self._context)

    @staticmethod
    def _accepts(comm: "Comm") -> bool:
        """Whether a handle of this class can refer to ``comm``."""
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
        return new_handle(rank and rank.contexts.parent, Intercomm)

    @classmethod
    def Join(cls, fd: int) -> Pending["Intercomm"]:
        """Make an intercommunicator with the process at the other end of a socket. Both call.

        The processes may belong to different jobs. Each reads exactly what the other writes, so the
        program can use the socket again afterwards. A port's secret passes through it unencrypted.

        Args:
            fd: The file descriptor of a connected stream socket, with nothing left to read.

        Returns:
            An intercommunicator with this process in one group and the other process in the other.

        Raises:
            MPIError: Of class ``ERR_PORT``, if the socket closes or the other end does not join.
            MPIError: In a simulation, which has only one job.

        If cancelled, the other process's call fails, or gives a communicator that is then revoked.
        Close the socket then.
        """
        COMM_SELF._live()
        return with_asyncio(DynamicLayer.load().comm_join(fd))

    @classmethod
    def _given_errhandler(cls, errhandler: Any, call: str) -> Action | None:
        """The handler for a communicator of a group. A bad one counts as a refused group."""
        try:
            if errhandler == Errhandler():
                return None
            return cls._prepare_errhandler(errhandler, call)
        except MPIError:
            subgroups.count_refused_group(COMM_WORLD._live())
            raise

    def _id_handle(self) -> "Comm":
        if self._role != ORDINARY:
            return Intracomm(self)
        classes: dict[int, type[Comm]] = {
            CART: Cartcomm,
            GRAPH: Graphcomm,
            DIST_GRAPH: Distgraphcomm,
        }
        return classes.get(self.topology, self._class_without_topology())(self)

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
        """As `Free`, but null and predefined handles are no error.

        ``COMM_WORLD`` and ``COMM_SELF`` stay as they are. Another handle on them becomes null.
        """
        if self._role == ORDINARY:
            super().free()
        elif self is not COMM_WORLD and self is not COMM_SELF:
            self._role, self._context = ORDINARY, None

    def transport(self, rank: int) -> str:
        """Return the name of the transport that reaches ``rank``. This opens no connection.

        Raises:
            ValueError: ``rank`` is ``PROC_NULL``, or is not in the communicator.
        """
        context = self._live()
        number = context.check_rank("transport", "rank", rank, False)
        if number < 0:
            raise ArgumentValueError("PROC_NULL has no transport", ErrorClass.RANK)
        peer = context.targets.peer(number)
        Rank.of(context).connections.route(peer)
        return peer.transport.name

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """End every rank of the job at once. In a simulation, end only the simulation.

        Args:
            errorcode: The job's exit status.
        """
        abort_job(integer(errorcode, "Abort: errorcode"))

    def Is_intra(self) -> bool:
        """Return whether this is an intracommunicator, whose calls name ranks of its own group."""
        return not self.Is_inter()

    def Get_topology(self) -> int:
        """Return ``CART``, ``GRAPH``, ``DIST_GRAPH``, or ``UNDEFINED`` if there is no topology."""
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

    def _class_without_topology(self) -> Any:
        return Intercomm if self.Is_inter() else Intracomm

    def Split(self, color: int = 0, key: int = 0, *, tag: Tag = 0) -> Pending["Comm"]:
        """Divide the ranks into new communicators, one for each colour. Every rank calls.

        Args:
            color: 0 or more, or ``UNDEFINED`` to be left out.
            key: The new ranks are in order of ``key``, and then of the old rank.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The communicator of this rank's colour, without a topology. It is null for ``UNDEFINED``
            and, in an intercommunicator, for a colour that no remote rank gave.

        Raises:
            MPIError: Some rank gave a bad argument.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return split.split(self._live(), color, key, tag, self._class_without_topology())

    def Split_type(
        self, split_type: int, key: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Pending["Comm"]:
        """Divide the ranks into new communicators, one for each host. Every rank calls.

        Args:
            split_type: ``COMM_TYPE_SHARED`` splits by host. ``COMM_TYPE_HW_UNGUIDED`` does so if
                there are several hosts. ``COMM_TYPE_HW_GUIDED`` and ``COMM_TYPE_RESOURCE_GUIDED``
                do so if ``info`` asks for it. ``UNDEFINED`` leaves this rank out.
            key: The new ranks are in order of ``key``, and then of the old rank.
            info: For the guided types, set ``mpi_hw_resource_type`` to ``mpi_shared_memory``.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The communicator of this host's ranks, or null if ``split_type`` does not split by host.

        Raises:
            MismatchError: The ranks gave different types, other than ``UNDEFINED``.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return split.split_type(
            self._live(), split_type, key, info, tag, self._class_without_topology()
        )

    def Create(self, group: Group, *, tag: Tag = 0) -> Pending["Comm"]:
        """Make a communicator of the members of a group, in the group's order. Every rank calls.

        Args:
            group: A part of `group`. Ranks may give different groups if those share no rank. In an
                intercommunicator, all ranks of one side give the same group.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The new communicator, without a topology. It is null if this rank is not in ``group``,
            or if one side of an intercommunicator would be empty.

        Raises:
            MismatchError: The groups overlap, and are not equal.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return split.create(self._live(), group, tag, self._class_without_topology())


class Intracomm(Comm, CommScans, CommPersistentScans, IntracommJobs["Intercomm"]):
    """A communicator within one group of ranks, such as ``COMM_WORLD``."""

    __module__ = "aiompi"

    @staticmethod
    def _accepts(comm: Comm) -> bool:
        return comm.Is_intra()

    if TYPE_CHECKING:

        def Split(self, color: int = 0, key: int = 0, *, tag: Tag = 0) -> Pending["Intracomm"]: ...
        def Split_type(
            self, split_type: int, key: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
        ) -> Pending["Intracomm"]: ...
        def Create(self, group: Group, *, tag: Tag = 0) -> Pending["Intracomm"]: ...

    def Create_group(self, group: Group, tag: Tag = 0) -> Pending["Intracomm"]:
        """Make a communicator of the members of a group. Only the members need to call.

        Calls with different sets of ranks are unrelated. A member keeps about 150 bytes for each
        set that it has used, until this communicator is freed. A report of a stalled call numbers
        the members from 0, in the order of ``COMM_WORLD``.

        Args:
            group: A part of `group`. All members give the same ranks in the same order.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The new communicator. A rank outside ``group`` gets null at once.

        Raises:
            ValueError: ``group`` is null, or has a member outside this communicator. The other
                members can't be told, and go on waiting.
            MismatchError: The members gave different orders, or have had different numbers of bad
                groups refused before.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return subgroups.create_group(self, "Create_group", group, tag, None, None, Intracomm)

    @classmethod
    def Create_from_group(
        cls,
        group: Group,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Errhandler | None = None,
    ) -> Pending[Self]:
        """Make a communicator of the members of a group, as `Create_group` on ``COMM_WORLD``.

        Args:
            group: The members, which all call.
            stringtag: The tag.
            info: Hints for the new communicator.
            errhandler: The new communicator's error handler. None means ``ERRORS_RETURN``.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        """
        action = (
            None if errhandler is None else cls._given_errhandler(errhandler, "Create_from_group")
        )
        return subgroups.create_group(
            COMM_WORLD, "Create_from_group", group, stringtag, info, action, cls
        )

    def Create_intercomm(
        self, local_leader: int, peer_comm: "Intracomm", remote_leader: int, tag: Tag = 0
    ) -> Pending["Intercomm"]:
        """Make an intercommunicator between this group and another. All ranks of both groups call.

        Args:
            local_leader: The rank of this group's leader, in this communicator.
            peer_comm: A communicator that has both leaders. Only the leaders read this argument.
                The call receives no message of the program's from it.
            remote_leader: The rank of the other group's leader, in ``peer_comm``.
            tag: An int or a str, the same in both groups. It is also the call's tag on this
                communicator.

        Returns:
            The intercommunicator.

        Raises:
            MismatchError: The groups share a rank, or a group's ranks named different leaders.
            MPIError: A leader gave a bad argument. Only its own group is told. If the other group
                then cancels its call, both must use a new ``tag`` to try again.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return intercomm.create_intercomm(
            self, local_leader, peer_comm, remote_leader, tag, Intercomm
        )

    def Create_cart(
        self,
        dims: Ints,
        periods: Sequence[bool] | bool | None = None,
        reorder: bool = False,
        *,
        tag: Tag = 0,
    ) -> Pending["Cartcomm"]:
        """Make a communicator whose ranks form a grid, in row-major order. Every rank calls.

        Args:
            dims: The length of each dimension. `Compute_dims` can choose them.
            periods: Whether each dimension wraps around, or one bool for all. The default is False.
            reorder: Has no effect. Ranks keep their order.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The new communicator. It is null on the ranks beyond the size of the grid.

        Raises:
            ValueError: The grid needs more ranks than there are.
            MismatchError: The ranks gave different grids.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return create.create_cart(self._live(), dims, periods, reorder, tag, Cartcomm)

    def Create_graph(
        self, index: Ints, edges: Ints, reorder: bool = False, *, tag: Tag = 0
    ) -> Pending["Graphcomm"]:
        """Make a communicator whose ranks form a graph. Every rank calls, with the whole graph.

        Args:
            index: The running total of the nodes' degrees. A leading 0 is skipped, so a sparse
                matrix's ``indptr`` works. If node 0 has no neighbours, start with two zeros.
            edges: The neighbours of node 0, then those of node 1, and so on.
            reorder: Has no effect. Ranks keep their order.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The new communicator. It is null on the ranks beyond the number of nodes.

        Raises:
            ValueError: ``index`` does not fit ``edges``, or there are more nodes than ranks.
            MismatchError: The ranks gave different graphs.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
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
    ) -> Pending["Distgraphcomm"]:
        """Make a communicator with a directed graph. Every rank calls, with its own edges.

        Args:
            sources: The ranks with an edge to this rank. ``PROC_NULL`` is allowed.
            destinations: The ranks that this rank has an edge to. ``PROC_NULL`` is allowed.
            sourceweights: A weight for each source. Weights are stored, and not used. If one rank
                gives weights, every rank with edges must.
            destweights: A weight for each destination.
            info: Hints for the new communicator.
            reorder: Has no effect. Ranks keep their order.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The new communicator. Its neighbours are in the order given.

        Raises:
            MismatchError: Only one end listed some edge, or only some ranks gave weights.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        given = sources, destinations, sourceweights, destweights, info
        return create.create_adjacent(self._live(), given, reorder, tag, Distgraphcomm)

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
    ) -> Pending["Distgraphcomm"]:
        """Make a communicator with a directed graph. Every rank calls, and may give any edges.

        Args:
            sources: The ranks at which the given edges start.
            degrees: The number of edges for each source.
            destinations: The ends of the first source's edges, then the second's, and so on.
            weights: A weight for each edge. Weights are stored, and not used. If one rank gives
                weights, every rank that gives edges must.
            info: Hints for the new communicator.
            reorder: Has no effect. Ranks keep their order.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The new communicator. Its neighbours are in the order of the ranks that gave the edges,
            and then in the order given.

        Raises:
            MismatchError: Only some ranks gave weights.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        given = sources, degrees, destinations, weights, info
        return create.create_dist_graph(self._live(), given, reorder, tag, Distgraphcomm)

    def Cart_map(self, dims: Ints, periods: Sequence[bool] | bool | None = None) -> int:
        """Return the rank that `Create_cart` would give this process, or ``UNDEFINED``."""
        return cartesian.cart_map(dims, periods, self.rank, self.size)

    def Graph_map(self, index: Ints, edges: Ints) -> int:
        """Return the rank that `Create_graph` would give this process, or ``UNDEFINED``."""
        return graph.graph_map(index, edges, self.rank, self.size)


class Topocomm(Intracomm, TopologyQueries, CommNeighbours, CommPersistentNeighbours):
    """A communicator with a topology. `Dup` keeps the topology; `Split` and `Create` drop it."""

    __module__ = "aiompi"

    @staticmethod
    def _accepts(comm: Comm) -> bool:
        return comm.is_topo


class Cartcomm(Topocomm, GridQueries):
    """A communicator whose ranks form a grid, in row-major order. See `Intracomm.Create_cart`.

    For each dimension in turn, a rank's neighbours are the one below and the one above. Past the
    edge of a dimension that is not periodic, the neighbour is ``PROC_NULL``.
    """

    __module__ = "aiompi"

    @staticmethod
    def _accepts(comm: Comm) -> bool:
        return comm.topology == CART

    def Sub(self, remain_dims: Sequence[bool], *, tag: Tag = 0) -> Pending["Cartcomm"]:
        """Divide the grid into grids of fewer dimensions. Every rank calls.

        Args:
            remain_dims: Whether each dimension is kept.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The grid of the ranks whose coordinates differ from this rank's only in kept dimensions.

        Raises:
            MismatchError: The ranks gave different ``remain_dims``.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return create.sub(self._live(), remain_dims, tag, Cartcomm)


class Graphcomm(Topocomm, GraphQueries):
    """A communicator with a graph that every rank knows. See `Intracomm.Create_graph`."""

    __module__ = "aiompi"

    @staticmethod
    def _accepts(comm: Comm) -> bool:
        return comm.topology == GRAPH


class Distgraphcomm(Topocomm, DistributedGraphQueries):
    """A communicator with a directed graph, of which each rank knows its own edges."""

    __module__ = "aiompi"

    @staticmethod
    def _accepts(comm: Comm) -> bool:
        return comm.topology == DIST_GRAPH


class Intercomm(Comm):
    """A communicator between two groups.

    `rank`, `size` and `group` describe the local group. Ranks in calls refer to the remote group.
    `Dup`, `Split`, `Split_type` and `Create` return intercommunicators.
    """

    __module__ = "aiompi"

    @staticmethod
    def _accepts(comm: Comm) -> bool:
        return comm.Is_inter()

    if TYPE_CHECKING:

        def Split(self, color: int = 0, key: int = 0, *, tag: Tag = 0) -> Pending["Intercomm"]: ...
        def Split_type(
            self, split_type: int, key: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
        ) -> Pending["Intercomm"]: ...
        def Create(self, group: Group, *, tag: Tag = 0) -> Pending["Intercomm"]: ...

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
    ) -> Pending[Self]:
        """Make an intercommunicator between two groups. All members of both groups call.

        Args:
            local_group: The group of this rank.
            local_leader: A rank in ``local_group``.
            remote_group: The other group.
            remote_leader: A rank in ``remote_group``, which that group gives as its local leader.
            stringtag: The tag, the same in both groups.
            info: Hints for the new communicator.
            errhandler: The new communicator's error handler. None means ``ERRORS_RETURN``.

        Returns:
            The intercommunicator. If either group is empty, null at once.

        Raises:
            ValueError: The groups share a rank, or this rank is not in ``local_group``. The other
                ranks can't be told, as in `Intracomm.Create_group`.
            MismatchError: The ranks gave different orders or leaders.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        """
        action = (
            None if errhandler is None else cls._given_errhandler(errhandler, "Create_from_groups")
        )
        local, remote = (local_group, local_leader), (remote_group, remote_leader)
        return intercomm.create_from_groups(COMM_WORLD, local, remote, stringtag, info, action, cls)

    def Get_remote_group(self) -> Group:
        """Return the remote group."""
        return group_of(self._known().targets)

    def Get_remote_size(self) -> int:
        """Return the number of ranks in the remote group."""
        return self._known().targets.size

    @property
    def remote_group(self) -> Group:
        """As `Get_remote_group`."""
        return self.Get_remote_group()

    @property
    def remote_size(self) -> int:
        """As `Get_remote_size`."""
        return self.Get_remote_size()

    def Merge(self, high: int = False, *, tag: Tag = 0) -> Pending[Intracomm]:
        """Make one intracommunicator of both groups. All ranks of both groups call.

        Args:
            high: The group that gives True comes after the group that gives False. If both give the
                same, the first is the group whose rank 0 comes first in ``COMM_WORLD``.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The new communicator.

        Raises:
            MismatchError: The ranks of one group gave different values of ``high``.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return intercomm.merge(self, high, tag, Intracomm)


COMM_NULL = Comm()
COMM_WORLD, COMM_SELF = Intracomm(), Intracomm()
COMM_WORLD._role, COMM_SELF._role = WORLD, SELF
