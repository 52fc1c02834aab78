"""Duplicating, comparing and freeing a `Comm`."""

from typing import Self

from aiompi.comm.base import ORDINARY, CommBase
from aiompi.comm.constructors import Pending, Tag, duplicate, free_handle
from aiompi.comm.group import CONGRUENT, IDENT, Group, compare, group_of
from aiompi.comm.info import Info
from aiompi.core.requests import Request
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass


class CommDup(CommBase):
    """The methods that duplicate, compare and free a communicator."""

    def Dup(self, info: Info | None = None, *, tag: Tag = 0) -> Pending[Self]:
        """Make a communicator with the same ranks and topology, and a new message space.

        Every rank calls. Attributes go through their copy callbacks. The name and the hints are not
        inherited.

        Args:
            info: Hints for the new communicator.
            tag: An int or a str. Calls with one tag match in the order in which they were made.

        Returns:
            The new communicator, of the same class as this one.

        Raises:
            MPIError: Some rank gave a bad argument, or its copy callback raised.

        If cancelled, each other rank raises `MPIError` or gets a communicator that is then revoked.
        This communicator stays usable.
        """
        return duplicate(self, "Dup", info, tag, False)

    def Dup_with_info(self, info: Info, *, tag: Tag = 0) -> Pending[Self]:
        """As `Dup`, with ``info`` required.

        If cancelled, it acts as `Dup` does.
        """
        return duplicate(self, "Dup_with_info", info, tag, False)

    def Clone(self, *, tag: Tag = 0) -> Pending[Self]:
        """As `Dup`, without hints.

        If cancelled, it acts as `Dup` does.
        """
        return duplicate(self, "Clone", None, tag, False)

    def Idup(self, info: Info | None = None, *, tag: Tag = 0) -> Pending[tuple[Self, Request]]:
        """Start a `Dup`, without waiting for the other ranks.

        Returns:
            The new communicator and a request. Use the communicator once the request is complete,
            and free it if the request fails.

        If cancelled, it acts as `Dup` does.
        """
        return duplicate(self, "Idup", info, tag, True)

    def Idup_with_info(self, info: Info, *, tag: Tag = 0) -> Pending[tuple[Self, Request]]:
        """As `Idup`, with ``info`` required.

        If cancelled, it acts as `Dup` does.
        """
        return duplicate(self, "Idup_with_info", info, tag, True)

    def Free(self) -> None:
        """Delete the attributes, and make every handle on this communicator null.

        This is local, and operations that have started go on. If a delete callback raises, the
        communicator stays. Calling it is optional: once every handle on a communicator is dropped,
        the rank's next constructor frees it.

        Raises:
            ValueError: The handle is null, ``COMM_WORLD`` or ``COMM_SELF``.
        """
        if self._role != ORDINARY:
            raise ArgumentValueError(
                "COMM_WORLD and COMM_SELF can't be freed; free only what a constructor returned",
                ErrorClass.COMM,
            )
        free_handle(self)

    def free(self) -> None:
        """As `Free`, but a null handle is no error."""
        if self._find() is not None:
            self.Free()

    def Get_group(self) -> Group:
        """Return the group of this communicator. Of an intercommunicator, the local group."""
        context = self._known()
        return group_of(context.rank_map, context.properties and context.properties.session)

    @property
    def group(self) -> Group:
        """As `Get_group`."""
        return self.Get_group()

    def Compare(self, comm: CommBase) -> int:
        """Compare this communicator with ``comm``.

        Returns:
            ``IDENT`` if they are one communicator, ``CONGRUENT`` if they have the same ranks in the
            same order, ``SIMILAR`` if the order differs, or else ``UNEQUAL``.

        Raises:
            ValueError: A handle is null.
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
