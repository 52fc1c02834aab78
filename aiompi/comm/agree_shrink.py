"""`Agree` and `Shrink`: each starts an agreement, and turns its result into a value or an error."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from aiompi._util.arguments import integer
from aiompi._util.coroutine import call_coroutine
from aiompi.collectives.identity import checked_tag
from aiompi.comm.constructors import (
    Pending,
    Tag,
    bind_handle,
    call_name,
    new_context,
    new_handle,
    release,
)
from aiompi.core.context import Context
from aiompi.core.context_table import derive_id
from aiompi.core.rank import Rank
from aiompi.core.requests import Request, request_of
from aiompi.datatypes.predefined import BYTE, INT
from aiompi.datatypes.specs import as_array
from aiompi.errors import (
    ArgumentTypeError,
    ErrorClass,
    MismatchError,
    MPIError,
    PeerLeftError,
    ProcFailedError,
)
from aiompi.recovery.agreement import AgreementResult
from aiompi.recovery.state import AgreementWait, Conclusion, Recovery


def _start_agreement(
    context: Context, name: str, tag: Any, conclude: Conclusion, read_flag: Callable[[], int]
) -> AgreementWait:
    """Begin the call. What ``read_flag`` raises is raised here, and fails it on the other ranks."""
    recovery = Recovery.of(Rank.of(context))
    try:
        tag = checked_tag(tag)
    except MPIError:
        recovery.count_refusal(context, name)
        raise
    try:
        flag = read_flag()
        if (
            error_in_checkpoint := context.owner.checkpoint_error(call_name(name, context))
        ) is not None:
            raise error_in_checkpoint
    except MPIError as error:
        recovery.decide(context, name, tag, _check_objection, objection=ascii(str(error))[1:-1])
        raise
    return recovery.decide(context, name, tag, conclude, flag)


def _check_objection(wait: AgreementWait, result: AgreementResult) -> None:
    if result.objection:
        raise MismatchError(f"{wait.describe()} failed: {result.objection}", ErrorClass.NOT_SAME)


def _agreed_flag(
    store: Callable[[int], None] | None, wait: AgreementWait, result: AgreementResult
) -> Any:
    _check_objection(wait, result)
    whole = wait.round.context
    flag = result.flags[0 not in whole.other_group]
    if store is not None and not wait.cancelled:
        store(flag)
    error: ProcFailedError | PeerLeftError
    if result.unacknowledged:
        ranks, names = _describe_ranks(whole, result.unacknowledged)
        error = ProcFailedError(
            f"{wait.describe()}: {names} died; have every rank call Ack_failed() to agree "
            "without it, or Shrink()",
            ranks,
        )
    elif result.left:
        error = PeerLeftError(
            f"{wait.describe()}: {_describe_ranks(whole, result.left)[1]} has left the job"
        )
    else:
        return flag if store is None else None
    error.flag = flag
    raise error


def _describe_ranks(whole: Context, ranks: tuple[int, ...]) -> tuple[list[int], str]:
    """The numbers by which calls name ``ranks``, without local ones; and a text for all."""
    theirs = whole.other_group
    targets = [theirs.index(rank) for rank in ranks if rank in theirs]
    words = [f"rank {rank}" for rank in targets]
    words += [f"local rank {whole.own_group.index(r)}" for r in ranks if r not in theirs]
    return targets, ", ".join(words)


async def _result(wait: AgreementWait) -> Any:
    return (wait if wait.ready() else await wait.wait()).result(None)


def agree(context: Context, flag: Any, tag: Tag) -> Pending[int]:
    """`Comm.Agree`."""
    read = partial(integer, flag, f"{call_name('Agree', context)}: flag")
    wait = _start_agreement(context, "Agree", tag, partial(_agreed_flag, None), read)
    return call_coroutine(wait.name, partial(_result, wait), if_unstarted=wait.cancel)


def _flag_array(spec: Any) -> Any:
    """The array that holds ``Iagree``'s flag. Four untyped bytes are a C int, as in MPI."""
    array, datatype = as_array(spec[0] if isinstance(spec, list | tuple) and spec else spec, True)
    if datatype is BYTE and array.shape == (INT.size,) and array.flags.c_contiguous:
        return array.view(np.intc)
    return array


def start_agreeing(context: Context, spec: Any, tag: Tag) -> Pending[Request]:
    """`Comm.Iagree`."""
    call = call_name("Iagree", context)
    array: Any = None

    def read() -> int:
        nonlocal array
        if not isinstance(spec, int):
            array = _flag_array(spec)
        if array is None or array.size != 1 or array.dtype.kind not in "iub":
            raise ArgumentTypeError(
                f"{call}: flag is {spec!r}; give a buffer of one integer, such as "
                "np.array([1], 'i'), for the result to go into",
                ErrorClass.BUFFER,
            )
        return integer(array.item(), f"{call}: flag")

    def store(flag: int) -> None:
        array[...] = np.int64(flag).astype(array.dtype)

    wait = _start_agreement(context, "Iagree", tag, partial(_agreed_flag, store), read)
    return call_coroutine(wait.name, partial(request_of, wait), if_unstarted=wait.cancel)


def shrink(context: Context, name: str, tag: Tag, kind: Any) -> Pending[Any]:
    """`Comm.Shrink` or `Comm.Ishrink`."""
    comm = new_handle(None, kind)

    def conclude(wait: AgreementWait, result: AgreementResult) -> None:
        _check_objection(wait, result)
        whole, gone = wait.round.context, {*result.dead, *result.left}
        ours, theirs = (
            [whole.rank_map.members[rank] for rank in group if rank not in gone]
            for group in (whole.own_group, whole.other_group)
        )
        if not theirs:
            ranks, names = _describe_ranks(whole, tuple(sorted(gone)))
            raise ProcFailedError(
                f"{wait.describe()}: no rank of the remote group is left; gone are {names}",
                ranks,
            )
        identifier = derive_id("Shrink", *wait.round.key)
        bind_handle(comm, new_context(context, identifier, ours, theirs if context.both else None))
        if wait.cancelled:
            revoke_and_free()

    def revoke_and_free() -> None:
        """The others have a communicator that includes this rank. They must not wait for it."""
        made = comm._find()
        if made is not None:
            Recovery.of(Rank.of(made)).revoke(made)
            release(made)

    def cancel() -> None:
        wait.cancel()
        revoke_and_free()

    async def body() -> Any:
        try:
            if name == "Ishrink":
                return comm, await request_of(wait)
            await _result(wait)
        except BaseException:
            revoke_and_free()
            raise
        return comm

    wait = _start_agreement(context, name, tag, conclude, lambda: -1)
    return call_coroutine(wait.name, body, if_unstarted=cancel)
