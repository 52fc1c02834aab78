"""mpipartition moves particles to the ranks of their cells, and copies those near a border."""

import numpy as np
from mpipartition import Partition, distribute, exchange, overload

partition = Partition(1, create_neighbor_topo=True)
comm = partition.comm
points = np.random.default_rng(comm.rank).random((2, 1000))
data = {"x": points[0], "y": points[1], "id": 1000 * comm.rank + np.arange(1000)}
data = distribute(partition, 1.0, data, ["x"])
padded = overload(partition, 1.0, data, 0.05, ["x"])
wanted = np.arange(comm.rank, 1000 * comm.size, comm.size)
swapped = exchange(partition, data, "id", wanted, do_all2all=True)
sums = [(len(each["id"]), int(each["id"].sum())) for each in (data, padded, swapped)]
if found := comm.gather((list(partition.coordinates), sums)):
    print(found)
