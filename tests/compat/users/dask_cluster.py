"""dask-mpi makes a scheduler, a client and a worker of the ranks."""

from dask_mpi import initialize
from distributed import Client

initialize(interface="lo", dashboard=False, dashboard_address="127.0.0.1:0")
with Client() as client:
    client.wait_for_workers(1)
    print(client.submit(sum, client.map(pow, range(20), [2] * 20)).result())
