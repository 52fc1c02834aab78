"""What every launcher is asked to run."""

SURVEY = """
    import aiompi, numpy, subprocess
    from aiompi.comm.base import current_rank
    async def main(comm):
        assert (comm.rank, comm.size) == (rank, size)
        data = numpy.full(300_000, rank + 1.0)
        await comm.Allreduce(aiompi.IN_PLACE, data)
        assert (data == size * (size + 1) / 2).all()
        assert await comm.alltoall([rank] * size) == list(range(size))
        hosts = await comm.allgather(list(current_rank().world.rank_map.hosts()))
        assert hosts == hosts[:1] * size
        return [hosts[0].index(host) for host in hosts[0]], [*map(comm.transport, range(size))]
    hosts, transports = aiompi.run(main)
    assert aiompi.run(main) == (hosts, transports)
    if rank == 0:
        child = [sys.executable, "-c", "import aiompi.bootstrap as b; assert b.current().size == 1"]
        subprocess.run(child, check=True)
        sys.stdout.write(" ".join(map(str, [*hosts, *transports])) + "\\n")
"""
"""Prints the first rank on each rank's host, and then how rank 0 reaches each."""

ENDING = """
    import aiompi
    async def main(comm):
        if rank == 1:
            {"abort": comm.Abort, "exit": sys.exit}[sys.argv[1]](7)
        await comm.recv(source=rank)
    aiompi.run(main)
"""
"""Any other argument raises `KeyError`. Only the launcher can end rank 0."""
