"""`kill`: end a rank from a test, whether it is a process or simulated."""

import asyncio
import contextlib
import os
import signal
from functools import partial

from aiompi._util.syscalls import ExitWatch
from aiompi.comm.base import current_rank, simulated_rank
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.testing.control import ParentChannel


def kill(rank: int) -> None:
    """End a rank of the world at once, and return when it is dead.

    A process gets ``SIGKILL``. A simulated rank's tasks are cancelled, and can no longer
    communicate. Messages that the rank had sent still arrive, and then the other ranks see it as
    dead. The test fails unless it runs with ``on_failure="continue"``. If a rank kills itself, the
    call does not return.

    Args:
        rank: A rank in the world. Outside a marked test, `aiompi.run_ranks` or a simulation, it
            must be the caller's own.

    Raises:
        MPIError: The caller has not joined a job, ``rank`` is invalid, or the caller cannot kill
            another rank.
    """
    owner = current_rank()
    if owner is None:
        raise MPIError("kill works on a rank that has joined its job, or on a simulated one")
    number = owner.world.check_rank("kill", "rank", rank, False)
    if number < 0:
        raise ArgumentValueError("PROC_NULL can't be killed", ErrorClass.RANK)
    if simulated_rank.get() is not None:
        owner.simulation.call_in_scheduler(partial(owner.simulation.kill, number))
        if owner.halted or number == owner.number:
            raise asyncio.CancelledError
    elif number == owner.world.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    elif ParentChannel.current is None:
        raise MPIError(
            f"kill({number}) on rank {owner.world.rank}: only in a test, run_ranks or a simulation "
            "can a rank kill another; have that rank call it"
        )
    else:
        _kill_process(ParentChannel.current.pid_of(number))


def _kill_process(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError), contextlib.closing(ExitWatch(pid)) as process:
        process.kill()
        process.wait()
