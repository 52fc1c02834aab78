"""dlp_mpi hands out items as ranks become free, and returns the results to rank 0."""

import dlp_mpi

results = list(dlp_mpi.map_unordered(lambda n: n**3, range(30)))
if dlp_mpi.IS_MASTER:
    print(dlp_mpi.SIZE, sorted(results))
