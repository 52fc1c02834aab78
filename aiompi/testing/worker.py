"""What the launcher starts on each rank of a `Job`: connect, and serve the program that comes."""

import os
import signal
import sys

from aiompi.bootstrap import identity
from aiompi.testing.link import Link
from aiompi.testing.messages import Program


def main() -> None:
    """Serve the job whose address is the one argument."""
    rank, _ = identity()
    link = Link(sys.argv[1], rank)
    program: Program
    sys.path[:], sys.argv[:], program = next(link.orders())
    program.serve(link)
    if link.interrupted:
        # Work that failed may have left children, which are in the group that this rank leads.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
