"""``python -m aiompi.bench``: aiompi against blocking mpi4py, measured in alternating turns.

`rows` lists what is measured. `workloads`, `probes`, `baselines`, `rank` and `peer_rank` run on the
ranks. The other modules run in the driver, which starts the ranks, gives each library its turns and
prints the tables. A "peer" is mpi4py on another MPI.
"""
