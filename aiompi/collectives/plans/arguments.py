"""The checks that plans share."""

from collections.abc import Callable
from typing import Any, TypeVar

from aiompi._util.arguments import as_int
from aiompi.collectives.call import Call
from aiompi.collectives.data import NO_DATA
from aiompi.collectives.fingerprint import NO_OP
from aiompi.collectives.schedule import Schedule
from aiompi.core.constants import PROC_NULL, ROOT
from aiompi.datatypes.buffers import names_in_place
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError

T = TypeVar("T")
NOTHING_TO_DO = Schedule([], 0, False)


def bad_argument(call: Call, complaint: str, error_class: int) -> ArgumentValueError:
    """The error for a bad argument of ``call``."""
    return ArgumentValueError(f"{call.name} on rank {call.rank}: {complaint}", error_class)


def read(call: Call, reader: Callable[..., T], *arguments: Any) -> T:
    """``reader(*arguments)``, with the call named in its errors."""
    try:
        return reader(*arguments)
    except MPIError as error:
        error.args = (f"{call.name} on rank {call.rank}: {error}",)
        raise


def find_root(call: Call, kind: int, root: Any) -> int:
    """The root's rank in the call's context. -1 means that the call has ended with nothing to do.

    That is the part of a rank that gives ``PROC_NULL`` on an intercommunicator.
    """
    number = root if type(root) is int else as_int(root)
    if number is None:
        raise ArgumentTypeError(
            f"{call.name} on rank {call.rank}: root={root!r} is not an int", ErrorClass.ROOT
        )
    others: range = call.context.other_group
    if 0 <= number < len(others):
        return others[number]
    if not call.context.between_groups:
        wanted = f"no rank of this communicator; give 0 to {len(others) - 1}"
    elif number == ROOT:
        return call.rank
    elif number == PROC_NULL:
        call.begin(kind, NOTHING_TO_DO, NO_DATA, -1, NO_OP, 0)
        return -1
    else:
        wanted = f"no remote rank; give 0 to {len(others) - 1}, ROOT or PROC_NULL"
    raise bad_argument(call, f"root={number} is {wanted}", ErrorClass.ROOT)


def is_in_place(call: Call, spec: Any) -> bool:
    """Whether ``spec``, where ``IN_PLACE`` is allowed, means that. As in mpi4py, None does."""
    if spec is not None and not names_in_place(spec):
        return False
    if spec is not None and call.context.between_groups:
        raise bad_argument(call, "IN_PLACE has no meaning between two groups", ErrorClass.BUFFER)
    return not call.context.between_groups


def one_for_each(call: Call, objects: Any, count: int) -> list[Any]:
    """``objects`` as a list of ``count``. As in mpi4py, None is as many Nones."""
    try:
        each = iter([None] * count if objects is None else objects)
    except TypeError:
        raise ArgumentTypeError(
            f"{call.name} on rank {call.rank}: give a sequence of {count} objects, "
            f"not a {type(objects).__name__}"
        ) from None
    listed = [value for _, value in zip(range(count + 1), each, strict=False)]
    if len(listed) != count:
        given = len(objects) if hasattr(objects, "__len__") else len(listed)
        raise bad_argument(
            call, f"give {count} objects, one for each rank, not {given}", ErrorClass.ARG
        )
    return listed
