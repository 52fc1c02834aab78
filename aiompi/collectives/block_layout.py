"""The flags and codes by which a message describes its blocks. `aiompi.collectives.axes` uses them.

A message's layout has four bits. The first is FORTRAN. The others mean one thing in a message that
is a single block, and another in one that may hold many equal blocks.
"""

from aiompi.errors import ErrorClass, MismatchError

FIRST, LAST, NO_AXIS = 0, -1, 1
"""The axis along which blocks lie. With NO_AXIS they are runs of memory."""
FLAT = 2
"""The code of a block that has no shape: its spec has a count or a datatype, or it is bytes."""
NO_MATCH, LOOSE, EXACT = range(3)

# For a block that was taken from a buffer of blocks.
STRIDED = 2
"""The block is not a run of the sender's memory, so the receiver must have its shape."""
AMBIGUOUS = 4
"""The other axis was possible too, so a receiver with several axes must have the block's shape."""
CONFIRM = 8
"""The root had no block to compare with. The receiver is to reply with its shape."""

# For the equal blocks of a gather, an allgather or an all-to-all.
REORDERED = 2
"""Some block has been put in another order than its sender's."""
ANY_FORTRAN = 4
"""Some block is from or for a Fortran array."""
SHAPES_DIFFER = 8

BY_INDEX = 2
"""In a reduction, some rank has read a Fortran array by index. FORTRAN: some rank in its order."""


def shape_mismatch(name: str, rank: int) -> MismatchError:
    """The error for blocks whose elements can't be told to belong at one place."""
    return MismatchError(
        f"{name} on rank {rank}: the ranks' blocks differ in shape, so it is not clear where each "
        "element belongs; give bare arrays that match on every rank, or a datatype on every rank",
        ErrorClass.NOT_SAME,
    )
