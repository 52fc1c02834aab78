"""``python -m aiompi.bench``: aiompi against blocking mpi4py, measured in alternating turns.

`rows` lists what is measured. `workloads`, `probes`, `baselines`, `rank` and `peer_rank` run on the
ranks. The other modules run in the driver, which starts the ranks, gives each library its turns and
prints the tables. `sweep` generates a measurement for every call of the API.
A "peer" is mpi4py on another MPI.
"""
