"""mpipool calls MPI from a thread for each task, and pickles with dill."""

from mpi4py import MPI
from mpipool import MPIExecutor

with MPIExecutor() as pool:
    pool.workers_exit()
    print(list(pool.map(lambda n: n**2 + MPI.COMM_WORLD.size, range(20))))
