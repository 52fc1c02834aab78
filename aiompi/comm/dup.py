"""Duplicating, comparing and freeing a `Comm`."""

from typing import Any, Self

from aiompi._util.coroutine import multiphase
from aiompi.collectives.plans.constructors import construct_alone
from aiompi.comm.attributes import copy_attributes, delete_attributes, topology_of
from aiompi.comm.base import ORDINARY, CommBase
from aiompi.comm.constructors import (
    Made,
    Tag,
    announce_cancelled,
    call_on,
    failed_here_alone,
    handle_on,
    offspring,
    refer,
    release,
)
from aiompi.comm.group import CONGRUENT, IDENT, Group, compare, group_of
from aiompi.comm.info import Info, hints_of
from aiompi.core.context import Context, derive_id
from aiompi.core.requests import Request
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass


def twin_of(context: Context, identifier: int, hints: dict[str, str]) -> Context:
    """A context that shares the members and topology of ``context``."""
    both = context.both
    remote = None if both is None else context.targets.members
    twin = offspring(
        context, identifier, context.rank_map.members, remote, hints, topology_of(context)
    )
    if both is not None and twin.both is not None:
        twin.both.rank_map = twin.both.targets = both.rank_map
    return twin


class CommDuplicating(CommBase):
    """Constructors are collectives: they take ``tag``, and match in the order of their calls.

    If one is cancelled on some rank, each other rank gets an `MPIError` or a communicator
    that is then revoked. The parent stays usable.
    """

    def Dup(self, info: Info | None = None, *, tag: Tag = 0) -> Made[Self]:
        """A communicator with the same ranks and topology, and a message space of its own.

        Attributes go through their copy callbacks. The name and hints are not inherited.
        """
        return self._duplicate("Dup", info, tag, False)

    def Dup_with_info(self, info: Info, *, tag: Tag = 0) -> Made[Self]:
        """As `Dup`, with the hints in ``info``."""
        return self._duplicate("Dup_with_info", info, tag, False)

    def Clone(self, *, tag: Tag = 0) -> Made[Self]:
        """As `Dup`."""
        return self._duplicate("Clone", None, tag, False)

    def Idup(self, info: Info | None = None, *, tag: Tag = 0) -> Made[tuple[Self, Request]]:
        """Start a `Dup`. Use the result once the request is complete; free it if that fails."""
        return self._duplicate("Idup", info, tag, True)

    def Idup_with_info(self, info: Info, *, tag: Tag = 0) -> Made[tuple[Self, Request]]:
        """As `Idup`, with the hints in ``info``."""
        return self._duplicate("Idup_with_info", info, tag, True)

    def _duplicate(self, name: str, info: Any, tag: Tag, as_request: bool) -> Made[Any]:
        context = self._live()
        duplicate = handle_on(None, type(self))

        def share(seed: int) -> None:
            hints = hints_of(info, f"{call_on(name, context)}: info")
            twin = twin_of(context, derive_id(seed), hints)
            refer(duplicate, twin)
            copy_attributes(self, context, twin)

        call = self._collective(
            name, tag, as_request, construct_alone, ("Dup", share, lambda seed, nothing: None)
        )

        async def body() -> Any:
            try:
                request = await call
            except BaseException as error:
                if duplicate._context is not None and failed_here_alone(error):
                    announce_cancelled(context, duplicate._context.id)
                duplicate.free()
                raise
            return (duplicate, request) if as_request else duplicate

        return multiphase(body, call)

    def Free(self) -> None:
        """Delete the attributes, and make every handle on this communicator null.

        It needs no other rank, and operations that have started go on. If a delete callback raises,
        the communicator stays. One whose handles are all dropped is freed in the same way.
        """
        if self._role != ORDINARY:
            raise ArgumentValueError(
                "COMM_WORLD and COMM_SELF can't be freed; free only what a constructor returned",
                ErrorClass.COMM,
            )
        context = self._known()
        if context.engine.thread:  # once the rank has left, any thread may tidy up
            self._live()
        delete_attributes(self, context)
        if not context.freed:
            release(context)

    def free(self) -> None:
        """As `Free`, but a null handle is no error."""
        if self._find() is not None:
            self.Free()

    def Get_group(self) -> Group:
        """The group of this communicator's ranks: in an intercommunicator, the local ones."""
        return group_of(self._known().rank_map)

    @property
    def group(self) -> Group:
        """As `Get_group`."""
        return self.Get_group()

    def Compare(self, comm: CommBase) -> int:
        """How two communicators relate.

        ``IDENT`` if they are one, ``CONGRUENT`` if they have the same ranks in the same order,
        ``SIMILAR`` if in another order, or else ``UNEQUAL``.
        """
        if not isinstance(comm, CommBase):
            raise ArgumentTypeError(f"Compare: comm is {comm!r}; give a Comm", ErrorClass.COMM)
        ours, theirs = self._known(), comm._known()
        if ours is theirs:
            return IDENT
        return max(
            CONGRUENT,
            compare(ours.rank_map.members, theirs.rank_map.members),
            compare(ours.targets.members, theirs.targets.members),
        )
