"""What the launcher runs on each host: it forks that host's ranks, and then relays for them."""

import os
import signal
import sys

import aiompi
from aiompi._util.framing import HEADER, decode_body, decode_header
from aiompi.launch import rank
from aiompi.launch.agent_channel import GREETING, MAX_MESSAGE_LENGTH, Assignment
from aiompi.launch.process import Place, fork_ranks, prepare_descriptors, prepare_to_fork


def _read_exactly(fd: int, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (part := os.read(fd, count - len(data))):
            raise EOFError
        data += part
    return data


def main() -> None:
    """Serve the launcher on standard input and output. This returns only in a rank."""
    reading, writing = os.dup(0), os.dup(1)
    os.dup2(2, 1)  # nothing else may write to the launcher
    blocked = prepare_to_fork()
    os.write(writing, b"\n" + GREETING + aiompi.__version__.encode() + b"\n")
    try:
        length = decode_header(_read_exactly(reading, HEADER.size), MAX_MESSAGE_LENGTH)
        job = Assignment(*decode_body(_read_exactly(reading, length))[1:])
    except EOFError:
        return  # another host has failed to start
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
    relay = Relay(reading, writing, our_input, dict(zip(job.ranks, started, strict=True)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signal.valid_signals() - blocked)
    relay.run(job.timeout)
    os._exit(0)


if __name__ == "__main__":
    main()
