"""parallel_statistics combines the means, variances and histograms of all ranks."""

import numpy as np
from mpi4py import MPI
from parallel_statistics import ParallelHistogram, ParallelMeanVariance

comm = MPI.COMM_WORLD
values = np.random.default_rng(comm.rank).normal(size=(3, 200))
moments, histogram = ParallelMeanVariance(3), ParallelHistogram(np.linspace(-3, 3, 7))
for index, row in enumerate(values):
    moments.add_data(index, row)
    histogram.add_data(row)
found, counts = moments.collect(comm, mode="allgather"), histogram.collect(comm)
if comm.rank == 0:
    print(np.round(found, 9), counts)
