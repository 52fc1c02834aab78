"""The index, mask, values and output of a gather or scatter. Each may be distributed itself.

A plain array is always the calling rank's own. If an index is distributed, each rank takes its part
of it. The whole selection then has a distribution, and the values are aligned with that.
"""

from typing import Any

import numpy as np

import aiompi as MPI
from aiompi.darray.calls import COLLECTIVES_PER_CALL, Pending, Tag
from aiompi.darray.distribution import Array, Distribution
from aiompi.darray.errors import BadTypeError, BadValueError
from aiompi.darray.indexing import Selection, broadcast_shape, entries_of, is_array
from aiompi.darray.local_part import LocalPart
from aiompi.darray.whole_array import redistribute


def check_ranks(part: LocalPart, comm: MPI.Intracomm, what: str) -> None:
    """Raise unless ``part`` is on the same ranks as ``comm``."""
    if part.comm is not comm and comm.Compare(part.comm) not in (MPI.IDENT, MPI.CONGRUENT):
        raise BadValueError(f"{what} is on a communicator of other ranks", MPI.ERR_COMM)


def aligned_with(selected: Distribution, part: LocalPart, what: str) -> Distribution:
    """How ``part`` must be distributed to broadcast to ``selected`` on each rank."""
    pairs = zip(reversed(part.shape), reversed(selected.shape), strict=False)
    if part.ndim > len(selected.shape) or any(own not in (1, full) for own, full in pairs):
        raise BadValueError(f"{what} has shape {part.shape}, which doesn't fit {selected.shape}")
    if part.shape == selected.shape:
        return selected
    return selected._for_operand(part.shape)


def destination(
    out: Any, array: LocalPart, shape: tuple[int, ...], selected: Distribution | None, masked: bool
) -> tuple[Array, Any]:
    """The array that a gather fills on this rank, and what it returns."""
    if out is None:
        local = (np.zeros if masked else np.empty)(shape, array.dtype)
        return local, local if selected is None else type(array)(array.comm, selected, local)
    if isinstance(out, LocalPart) and selected is not None and out.distribution != selected:
        raise BadValueError(f"out has {out.distribution}, but the index selects {selected}")
    local = out.local if isinstance(out, LocalPart) else out
    if not isinstance(local, np.ndarray) or local.dtype != array.dtype:
        given = local.dtype if isinstance(local, np.ndarray) else type(local).__name__
        raise BadTypeError(f"out is of type {given}; give an array of {array.dtype}")
    if local.shape != shape:
        raise BadValueError(f"out has shape {local.shape}, but the index selects {shape}")
    if not (local.flags.c_contiguous and local.flags.writeable):
        raise BadValueError("out must be C-contiguous and writable")
    return local, out


class Operands:
    """The arguments of one call. The constructor numbers the redistributions that align them."""

    def __init__(self, array: LocalPart, index: Any, mask: Any, values: Any, tag: Tag) -> None:
        self.array, self.tag = array, tag
        self.moves: list[tuple[int, Pending[LocalPart]]] = []
        self.indexed: Distribution | None = None
        self.selected: Distribution | None = None
        """The distribution of the result. ``indexed`` is that of the broadcast index arrays."""
        self.error: Exception | None = None
        try:
            self.items = [*entries_of(index, array.ndim), mask, values]
            self._align()
        except Exception as error:
            self.error = error

    def _align(self) -> None:
        *entries, mask, values = self.items
        for item in self.items:
            if isinstance(item, LocalPart):
                check_ranks(item, self.array.comm, "an operand")
        parts = [each for each in (*entries, mask) if isinstance(each, LocalPart)]
        if not any(isinstance(each, LocalPart) for each in entries):
            return
        shape = broadcast_shape([each.shape for each in entries if isinstance(each, LocalPart)])
        reference = next((each.distribution for each in parts if each.shape == shape), None)
        self.indexed = reference or Distribution(shape, None, self.array.comm.size)
        skeleton = Selection(
            self.array.distribution, [0 if is_array(e) else e for e in entries], None
        )
        self.selected = self.indexed._around(skeleton.before, skeleton.after)
        for place, item in enumerate(self.items[:-1]):
            self._move(place, item, self.indexed, "the mask")
        self._move(-1, values, self.selected, "the array of values")

    def _move(self, place: int, item: Any, target: Distribution, what: str) -> None:
        if isinstance(item, LocalPart):
            wanted = aligned_with(target, item, what)
            if item.distribution != wanted:
                call = redistribute(
                    item, self.array.comm, lambda: wanted, self.tag, self._collective_count
                )
                self.moves.append((place, call))

    def _collective_count(self) -> int:
        return COLLECTIVES_PER_CALL * (len(self.moves) + 1)

    def close(self) -> None:
        for _, call in self.moves:
            call.close()

    async def select(self) -> tuple[Selection, Any]:
        """Finish the redistributions, and return this rank's selection and its values."""
        if self.error is not None:
            raise self.error
        for place, call in self.moves:
            self.items[place] = await call
        *entries, mask, values = (e.local if isinstance(e, LocalPart) else e for e in self.items)
        selection = Selection(self.array.distribution, entries, None)
        if self.indexed is not None:
            shape = self.indexed.local_shape(self.array.comm.rank)
            if broadcast_shape([selection.common, shape]) != shape:
                raise BadValueError(
                    f"the indices have shape {selection.common} here, but this rank's part of the "
                    f"distributed index has {shape}"
                )
            entries = [np.broadcast_to(e, shape) if is_array(e) else e for e in entries]
        elif mask is None:
            return selection, values
        return Selection(self.array.distribution, entries, mask), values

    def signature(self) -> str:
        """A description of the arguments that must be the same on all ranks."""
        signature = f"on {self.array._describe()}"
        return (
            signature
            if self.selected is None
            else f"{signature} with an index {self.selected._text}"
        )

    def writers(self) -> list[bool]:
        """For each rank, whether it scatters. Of the replicas of an index, only the first does."""
        ranks = np.arange(self.array.comm.size)
        repeats = ranks * 0 if self.indexed is None else self.indexed._replica_of(ranks)
        return [each == 0 for each in repeats.tolist()]


def values_for(values: Any, selected: Distribution | None, comm: MPI.Intracomm) -> Any:
    """This rank's part of a plan's ``values``, which must be aligned already."""
    if not isinstance(values, LocalPart):
        return values
    check_ranks(values, comm, "the array of values")
    if selected is not None:
        wanted = aligned_with(selected, values, "the array of values")
        if values.distribution != wanted:
            raise BadValueError(
                f"the values have {values.distribution}, but the plan needs {wanted}; "
                "redistribute them first"
            )
    return values.local
