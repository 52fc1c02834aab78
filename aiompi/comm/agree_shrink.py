"""`Agree` and `Shrink`: what each makes of the verdict that the ranks have agreed on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from aiompi._util.arguments import integer
from aiompi._util.coroutine import call_coroutine
from aiompi.collectives.identity import checked_tag
from aiompi.comm.constructors import Made, Tag, call_on, handle_on, offspring, refer, release
from aiompi.core.context import Context, derive_id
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


def _decide(
    context: Context, name: str, tag: Any, conclude: Conclusion, read_flag: Callable[[], int]
) -> AgreementWait:
    """Begin the call. What ``read_flag`` raises is raised here, and fails it on the other ranks."""
    desk = Recovery.of(Rank.of(context))
    try:
        tag = checked_tag(tag)
    except MPIError:
        desk.count_refusal(context, name)
        raise
    try:
        flag = read_flag()
        if (obstacle := context.owner.checkpoint_error(call_on(name, context))) is not None:
            raise obstacle
    except MPIError as error:
        desk.decide(context, name, tag, _check_objection, objection=ascii(str(error))[1:-1])
        raise
    return desk.decide(context, name, tag, conclude, flag)


def _check_objection(decision: AgreementWait, verdict: AgreementResult) -> None:
    if verdict.objection:
        raise MismatchError(
            f"{decision.describe()} failed: {verdict.objection}", ErrorClass.NOT_SAME
        )


def _agreed_flag(
    store: Callable[[int], None] | None, decision: AgreementWait, verdict: AgreementResult
) -> Any:
    _check_objection(decision, verdict)
    spanning = decision.round.context
    flag = verdict.flags[0 not in spanning.other_group]
    if store is not None and not decision.cancelled:
        store(flag)
    error: ProcFailedError | PeerLeftError
    if verdict.unacknowledged:
        ranks, names = _name(spanning, verdict.unacknowledged)
        error = ProcFailedError(
            f"{decision.describe()}: {names} died; have every rank call Ack_failed() to agree "
            "without it, or Shrink()",
            ranks,
        )
    elif verdict.left:
        error = PeerLeftError(
            f"{decision.describe()}: {_name(spanning, verdict.left)[1]} has left the job"
        )
    else:
        return flag if store is None else None
    error.flag = flag
    raise error


def _name(spanning: Context, ranks: tuple[int, ...]) -> tuple[list[int], str]:
    """Those of ``ranks`` that calls can refer to, as they do; and words for all."""
    theirs = spanning.other_group
    targets = [theirs.index(rank) for rank in ranks if rank in theirs]
    words = [f"rank {rank}" for rank in targets]
    words += [f"local rank {spanning.own_group.index(r)}" for r in ranks if r not in theirs]
    return targets, ", ".join(words)


async def _result(decision: AgreementWait) -> Any:
    return (decision if decision.ready() else await decision.wait()).result(None)


def agree(context: Context, flag: Any, tag: Tag) -> Made[int]:
    """`Comm.Agree`."""
    read = partial(integer, flag, f"{call_on('Agree', context)}: flag")
    decision = _decide(context, "Agree", tag, partial(_agreed_flag, None), read)
    return call_coroutine(decision.name, partial(_result, decision), if_unstarted=decision.cancel)


def _flag_array(spec: Any) -> Any:
    """The array that holds ``Iagree``'s flag. Four untyped bytes are a C int, as in MPI."""
    array, datatype = as_array(spec[0] if isinstance(spec, list | tuple) and spec else spec, True)
    if datatype is BYTE and array.shape == (INT.size,) and array.flags.c_contiguous:
        return array.view(np.intc)
    return array


def start_agreeing(context: Context, spec: Any, tag: Tag) -> Made[Request]:
    """`Comm.Iagree`."""
    call = call_on("Iagree", context)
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

    decision = _decide(context, "Iagree", tag, partial(_agreed_flag, store), read)
    return call_coroutine(
        decision.name, partial(request_of, decision), if_unstarted=decision.cancel
    )


def shrink(context: Context, name: str, tag: Tag, kind: Any) -> Made[Any]:
    """`Comm.Shrink` or `Comm.Ishrink`."""
    comm = handle_on(None, kind)

    def conclude(decision: AgreementWait, verdict: AgreementResult) -> None:
        _check_objection(decision, verdict)
        spanning, gone = decision.round.context, {*verdict.dead, *verdict.left}
        ours, theirs = (
            [spanning.rank_map.members[rank] for rank in group if rank not in gone]
            for group in (spanning.own_group, spanning.other_group)
        )
        if not theirs:
            ranks, names = _name(spanning, tuple(sorted(gone)))
            raise ProcFailedError(
                f"{decision.describe()}: no rank of the remote group is left; gone are {names}",
                ranks,
            )
        identifier = derive_id("Shrink", *decision.round.key)
        refer(comm, offspring(context, identifier, ours, theirs if context.both else None))
        if decision.cancelled:
            disown()

    def disown() -> None:
        """The others have a communicator with this rank in it, and must not wait for it there."""
        made = comm._find()
        if made is not None:
            Recovery.of(Rank.of(made)).revoke(made)
            release(made)

    def cancel() -> None:
        decision.cancel()
        disown()

    async def body() -> Any:
        try:
            if name == "Ishrink":
                return comm, await request_of(decision)
            await _result(decision)
        except BaseException:
            disown()
            raise
        return comm

    decision = _decide(context, name, tag, conclude, lambda: -1)
    return call_coroutine(decision.name, body, if_unstarted=cancel)
