"""The program of the workers that ``MPIPoolExecutor`` spawns."""

from .. import MPI
from ..run import set_abort_status
from ._worker import serve


def main() -> None:
    """Serve the parent until it has no more tasks."""
    try:
        parent = MPI.Comm.Get_parent()
        serve(parent, MPI.COMM_WORLD.Dup())
        parent.Disconnect()
    except BaseException as error:
        set_abort_status(error)
        raise


if __name__ == "__main__":
    main()
