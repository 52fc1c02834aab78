"""``python -m aiompi.bench``: aiompi beside blocking mpi4py, measured in turns.

`rows` lists what is measured. `workloads`, `probes`, `baselines`, `rank` and the `peer_` modules
run on the ranks. The others run in the driver, which starts the ranks, tells them when it is their
turn and prints the tables.
"""
