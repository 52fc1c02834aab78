# cython: boundscheck=False, wraparound=False
"""`Plan`, and the checks that plans share."""

import importlib
import re
from itertools import islice
from typing import Any

from numpy import ndarray

from aiompi._util.arguments import as_int
from aiompi.collectives.call import Call
from aiompi.collectives.data import NO_DATA
from aiompi.collectives.fingerprint import KIND, KINDS, NO_OP
from aiompi.collectives.schedule import NOTHING_TO_DO
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.core.constants import PROC_NULL, ROOT
from aiompi.datatypes.buffers import Buffer, names_in_place
from aiompi.datatypes.decoder import decode_spec
from aiompi.datatypes.device import on_host
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf import ints

PLANS: list["Plan | None"] = [None] * len(KINDS)
"""By kind."""
MODULES = {
    "reduce_scatter": "reduce_scatter",
    "all(gather|toall)": "alltoall",
    "gather|scatter": "gather",
}
"""The first pattern that a kind's name has gives the module of its plan, or else it is `basic`."""


class Plan:
    """The plan of the calls of one ``kind``, whose schedules are those of ``collective``."""

    def __init__(self, kind: str, collective: str) -> None:
        self.kind, self.collective = KIND[kind], COLLECTIVES.index(collective)
        self.form = kind[len(kind) - 1]
        """How a spec gives its blocks: v, w, or else they are equal."""
        PLANS[self.kind] = self

    def run(self, call: Call, first: Any, second: Any, third: Any, fourth: Any) -> None:
        """Check the arguments, and end in `Call.run` or `Call.begin`.

        Without a subclass, ``first`` is a function that does so, and ``second`` its arguments.
        """
        first(call, *second)


Plan(KINDS[0], "barrier")


def plan_for(kind: int) -> Plan:
    """The plan of a kind of call."""
    plan: Plan | None = PLANS[kind]
    return _load(kind) if plan is None else plan


def _load(kind: int) -> Any:
    name = KINDS[kind].lower()
    module = next((MODULES[each] for each in MODULES if re.search(each, name)), "basic")
    importlib.import_module(f"aiompi.collectives.plans.{module}")
    return PLANS[kind]


def parse(call: Call, memory: Buffer, spec: Any, writable: bool) -> Buffer:
    """The buffer for a spec, which is usually ``memory``; or an argument error."""
    buffer = decode_spec(memory, spec, writable)
    if buffer is None:
        return on_host(call.context.parse(call.name, spec, writable))
    return buffer


def bad_argument(call: Call, complaint: str, error_class: int) -> ArgumentValueError:
    """The error for a bad argument of ``call``."""
    return ArgumentValueError(f"{call.name} on rank {call.rank}: {complaint}", error_class)


def name_call(call: Call, error: MPIError) -> None:
    """Put the call's name before the text of an error that a parser has raised."""
    error.args = (f"{call.name} on rank {call.rank}: {error}",)


def find_root(call: Call, kind: int, root: Any) -> int:
    """The root's rank in the call's context. -1 means that the call has ended with nothing to do.

    That is the part of a rank that gives ``PROC_NULL`` on an intercommunicator.
    """
    rank = ints.small_int(root, -1)
    if 0 <= rank < call.context.size and not call.context.between_groups:
        return rank
    return _find_other_root(call, kind, root)


def _find_other_root(call: Call, kind: int, root: Any) -> int:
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
    if type(spec) is ndarray or (spec is not None and not names_in_place(spec)):
        return False
    if spec is not None and call.context.between_groups:
        raise bad_argument(call, "IN_PLACE has no meaning between two groups", ErrorClass.BUFFER)
    return not call.context.between_groups


def one_for_each(call: Call, objects: Any, count: int) -> list[Any]:
    """``objects`` as a list of ``count``. As in mpi4py, None is as many Nones."""
    if (type(objects) is list or type(objects) is tuple) and len(objects) == count:
        return list(objects)
    try:
        each = iter([None] * count if objects is None else objects)
    except TypeError:
        raise ArgumentTypeError(
            f"{call.name} on rank {call.rank}: give a sequence of {count} objects, "
            f"not a {type(objects).__name__}"
        ) from None
    listed = list(islice(each, count + 1))
    if len(listed) != count:
        given = len(objects) if hasattr(objects, "__len__") else len(listed)
        raise bad_argument(
            call, f"give {count} objects, one for each rank, not {given}", ErrorClass.ARG
        )
    return listed
