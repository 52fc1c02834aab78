"""What the launcher runs on each host: it forks that host's ranks, and then relays for them."""

import os
import signal
import sys

import aiompi
from aiompi.launch import rank
from aiompi.launch.agent_channel import GREETING, READ_SIZE, Assignment, new_unpacker
from aiompi.launch.process import Place, fork_ranks, prepare_descriptors, prepare_to_fork


def main() -> None:
    """Serve the launcher on standard input and output. This returns only in a rank."""
    reading, writing = os.dup(0), os.dup(1)
    os.dup2(2, 1)  # nothing else may write to the launcher
    blocked = prepare_to_fork()
    os.write(writing, b"\n" + GREETING + aiompi.__version__.encode() + b"\n")
    unpacker = new_unpacker()
    while (message := next(unpacker, None)) is None:
        if not (data := os.read(reading, READ_SIZE)):
            return  # another host has failed to start
        unpacker.feed(data)
    job = Assignment(*message[1:])
    prepare_descriptors(len(job.ranks))
    their_input, our_input = os.pipe()
    os.dup2(their_input, 0)
    os.close(their_input)
    try:
        started = fork_ranks(job.ranks, job.merged)
    except OSError as error:
        sys.exit(str(error))
    if isinstance(started, Place):
        for fd in (reading, writing, our_input):
            os.close(fd)
        rank.become(started, job.size, len(job.ranks), job.program, blocked)
        return
    from aiompi.launch.relay import Relay  # only now, so that no rank holds it

    os.dup2(2, 0)  # so that the input loses its last reader with rank 0
    relay = Relay(reading, writing, our_input, dict(zip(job.ranks, started, strict=True)), unpacker)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signal.valid_signals() - blocked)
    relay.run(job.timeout)
    os._exit(0)


if __name__ == "__main__":
    main()
