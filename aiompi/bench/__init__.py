"""``python -m aiompi.bench``: aiompi beside blocking mpi4py, measured in turns.

`rows` lists what is measured. `workloads` and `probes` run on the ranks; the other modules run
in the driver, which starts the ranks, tells them when it is their turn and prints the tables.
"""
