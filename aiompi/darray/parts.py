"""`Part`: the half of `DistArray` that needs no communication."""

import math
from typing import Any, NoReturn

import numpy as np

import aiompi as MPI
from aiompi.darray.axes import Array, Axis, Indices
from aiompi.darray.distributions import Distribution
from aiompi.darray.errors import BadTypeError, BadValueError
from aiompi.darray.indexing import point_indices
from aiompi.darray.turns import Turns


class Part:
    """One rank's part of an array, and the maps between its indices and the global ones."""

    def __init__(self, comm: MPI.Intracomm, distribution: Distribution, local: Array) -> None:
        """Wrap ``local``, a C-contiguous array of this rank's shape. No other rank is asked."""
        shape = distribution.local_shape(comm.rank)
        if distribution.ranks != comm.size or local.shape != shape or not local.flags.carray:
            raise BadValueError(
                f"rank {comm.rank} of {comm.size} needs a writable C-contiguous array of shape "
                f"{shape} for {distribution}, and has one of {local.shape}"
            )
        self.comm = comm
        self.distribution = distribution
        self._local = local
        self._turns = Turns(comm.rank, distribution._other_replicas(comm.rank))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._words()}>"

    def _words(self) -> str:
        return f"{self.dtype} {self.distribution._text}"

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise BadTypeError("a DistArray is no numpy array; use .local, or await .collect()")

    @property
    def local(self) -> Array:
        """This rank's elements, in global order. Assigning to it copies into the same memory."""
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
        """How each axis is shared out."""
        return self.distribution.axes

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of the process grid."""
        return self.distribution.grid

    def global_indices(self) -> tuple[Indices, ...]:
        """The index of this rank's part: ``local`` equals ``full[a.global_indices()]``."""
        return self.distribution.global_indices(self.comm.rank)

    def owner(self, index: Any) -> Any:
        """The rank that holds each element of a global index, which has an item for every axis.

        Of replicas, it is the one that this rank reads from: itself, if it is among them.
        """
        owners = self.distribution._replica_of(self.comm.rank)
        indices = point_indices(index, self.shape)
        for each, along in zip(self.distribution._maps, indices, strict=True):
            owners = owners + each.locate(along)[0] * each.stride
        return owners

    def to_local(self, index: Any) -> tuple[Indices, ...]:
        """Where the elements of a global index are in their owners' ``local``."""
        pairs = zip(self.distribution._maps, point_indices(index, self.shape), strict=True)
        return tuple(each.locate(along)[1] for each, along in pairs)

    def to_global(self, index: Any) -> tuple[Indices, ...]:
        """The global index of some elements of this rank's ``local``."""
        pairs = zip(self.distribution._maps, point_indices(index, self.local.shape), strict=True)
        return tuple(each.globalize(each.part_of(self.comm.rank), along) for each, along in pairs)
