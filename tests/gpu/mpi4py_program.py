"""Two ranks use GPU arrays under ``--mpi4py``: ``mpi4py_program.py LIBRARY``."""

import sys
import threading

import numpy as np
from libraries import library
from mpi4py import MPI

comm = MPI.COMM_WORLD
gpu, other = library(sys.argv[1], comm.rank), 1 - comm.rank
for count in 3, 300_000:
    data, room = gpu.array(np.zeros(count)), gpu.array(np.zeros(count))
    gpu.fill_later(data, comm.rank + 1)
    request = comm.Isend([data, MPI.DOUBLE], other)
    thread = threading.Thread(target=request.Wait)
    thread.start()
    comm.Recv([room, count, MPI.DOUBLE], other)
    thread.join()
    assert (gpu.host(room) == other + 1).all()
    request = comm.Iallreduce(MPI.IN_PLACE, room)
    while not request.Test():
        pass
    assert (gpu.host(room) == 3).all()

data, grid = gpu.array(np.full(2, comm.rank + 1.0)), gpu.array(np.zeros((2, 3)))
comm.Allgatherv(data, [grid, [2, 2], [4, 0], MPI.DOUBLE])
assert gpu.host(grid).tolist() == [[2, 2, 0], [0, 1, 1]]

window = MPI.Win.Allocate(16, 8, comm=comm)
window.Fence()
window.Put(data, other)
window.Fence()
assert np.frombuffer(window.tomemory()).tolist() == [other + 1] * 2
window.Free()

file = MPI.File.Open(comm, "blocking", MPI.MODE_RDWR | MPI.MODE_CREATE)
file.Write_ordered(data)
file.Read_at_all(0, [grid, 4, MPI.DOUBLE])
assert gpu.host(grid).tolist() == [[1, 1, 2], [2, 1, 1]]
file.Close()

array = gpu.array_for_objects(np.full(2, comm.rank))
[arrived] = comm.sendrecv([array], other)
assert gpu.device_of(arrived) == gpu.device
assert gpu.host(arrived).tolist() == [other] * 2
print("done")
