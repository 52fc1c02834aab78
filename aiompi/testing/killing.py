"""`kill`: end a rank from a test, whether it is a process or simulated."""

import asyncio
import contextlib
import os
import signal
from functools import partial

from aiompi._util.syscalls import ExitWatch
from aiompi.comm.base import current_rank, simulated_rank
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.testing.link import Link


def kill(rank: int) -> None:
    """End ``rank`` of the world at once, and return when it is dead.

    A process gets SIGKILL. A simulated rank's tasks are cancelled, and can no longer communicate.
    What it had sent still arrives, and then the others see it as dead. A rank that kills itself
    does not return from this call. Outside a test, `run_ranks` or a simulation, that is the only
    rank that it can kill.
    """
    owner = current_rank()
    if owner is None:
        raise MPIError("kill works on a rank that has joined its job, or on a simulated one")
    number = owner.world.check_rank("kill", "rank", rank, False)
    if number < 0:
        raise ArgumentValueError("PROC_NULL can't be killed", ErrorClass.RANK)
    if simulated_rank.get() is not None:
        owner.run.on_driver(partial(owner.run.kill, number))
        if owner.halted or number == owner.number:
            raise asyncio.CancelledError
    elif number == owner.world.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    elif Link.current is None:
        raise MPIError(
            f"kill({number}) on rank {owner.world.rank}: only in a test, run_ranks or a simulation "
            "can a rank kill another; have that rank call it"
        )
    else:
        _kill_process(Link.current.process_of(number))


def _kill_process(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError), contextlib.closing(ExitWatch(pid)) as process:
        process.kill()
        process.wait()
