"""`LocalPart`: the base class of `DistArray`, with everything that needs no communication."""

import math
from typing import Any, NoReturn

import numpy as np

import aiompi as MPI
from aiompi.darray.distribution import Array, Axis, Distribution, Indices
from aiompi.darray.errors import BadTypeError, BadValueError
from aiompi.darray.indexing import point_indices
from aiompi.darray.scatter_order import ScatterQueue


class LocalPart:
    """One rank's part of an array, and the maps between its indices and the global ones."""

    def __init__(self, comm: MPI.Intracomm, distribution: Distribution, local: Array) -> None:
        """Wrap ``local``, a writable C-contiguous array of this rank's shape. It is local."""
        shape = distribution.local_shape(comm.rank)
        if distribution.ranks != comm.size or local.shape != shape or not local.flags.carray:
            raise BadValueError(
                f"rank {comm.rank} of {comm.size} needs a writable C-contiguous array of shape "
                f"{shape} for {distribution}, and has one of {local.shape}"
            )
        self.comm = comm
        self.distribution = distribution
        self._local = local
        self._scatters = ScatterQueue(comm.rank, distribution._other_replicas(comm.rank))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._describe()}>"

    def _describe(self) -> str:
        return f"{self.dtype} {self.distribution._text}"

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise BadTypeError("a DistArray is no numpy array; use .local, or await .collect()")

    @property
    def local(self) -> Array:
        """This rank's elements, in global order. Assigning to it copies into the same memory.

        If the array has replicas, change it in the same way on all of them.
        """
        return self._local

    @local.setter
    def local(self, values: Any) -> None:
        if values is not self._local:
            self._local[...] = values

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._local.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""
        return self.distribution.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The global number of elements."""
        return math.prod(self.shape)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """How each axis is divided: `Block`, `Cyclic` or `Whole`."""
        return self.distribution.axes

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of the process grid."""
        return self.distribution.grid

    def global_indices(self) -> tuple[Indices, ...]:
        """Return the index for which ``local`` equals ``full[index]``, shaped as by ``np.ix_``."""
        return self.distribution.global_indices(self.comm.rank)

    def owner(self, index: Any) -> Any:
        """Return the rank that holds each element of a global index.

        Among replicas, it is the one that this rank reads from: this rank, if it is one of them.

        Args:
            index: An integer or an integer array for every axis. They broadcast together.

        Raises:
            IndexError: If the index is out of range, or lacks an axis.
        """
        owners = self.distribution._replica_of(self.comm.rank)
        indices = point_indices(index, self.shape)
        for each, along in zip(self.distribution._maps, indices, strict=True):
            owners = owners + each.locate(along)[0] * each.stride
        return owners

    def to_local(self, index: Any) -> tuple[Indices, ...]:
        """Convert a global index to an index into each owner's ``local``.

        Args:
            index: An integer or an integer array for every axis. They broadcast together.

        Returns:
            An integer array for each axis.

        Raises:
            IndexError: If the index is out of range, or lacks an axis.
        """
        pairs = zip(self.distribution._maps, point_indices(index, self.shape), strict=True)
        return tuple(each.locate(along)[1] for each, along in pairs)

    def to_global(self, index: Any) -> tuple[Indices, ...]:
        """Convert an index into this rank's ``local`` to a global index.

        Args:
            index: An integer or an integer array for every axis. They broadcast together.

        Returns:
            An integer array for each axis.

        Raises:
            IndexError: If the index is outside ``local``, or lacks an axis.
        """
        pairs = zip(self.distribution._maps, point_indices(index, self.local.shape), strict=True)
        return tuple(each.to_global(each.part_of(self.comm.rank), along) for each, along in pairs)
