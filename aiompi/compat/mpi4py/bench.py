"""``python -m mpi4py.bench``: quick checks of an installation. `aiompi.bench` measures more."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from . import MPI
from .futures import MPIPoolExecutor
from .util import pkl5, sync

Words = Sequence[str] | None


def _parse(command: str, args: Words, **options: tuple[str, int]) -> argparse.Namespace:
    """Each option has its letter and its default."""
    parser = argparse.ArgumentParser(f"python -m mpi4py.bench {command}")
    parser.add_argument("-q", "--quiet", action="store_true")
    for name, (letter, default) in options.items():
        flags = (f"-{letter}", f"--{name.replace('_', '-')}")
        if default is False:
            parser.add_argument(*flags, action="store_true")
        else:
            parser.add_argument(*flags, type=int, default=default)
    return parser.parse_args(args or ())


def _time(step: Callable[[], object], skip: int, loop: int) -> list[float]:
    times = []
    for _ in range(skip + loop):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times[skip:]


def _sizes(least: int, most: int) -> list[int]:
    return [size for size in (0, *(1 << bit for bit in range(40))) if least <= size <= most]


def _row(size: int, rate: float, times: list[float]) -> str:
    mean, deviation = statistics.fmean(times), statistics.pstdev(times)
    return f"{size:10d}{rate / mean:18.2f} | {mean:.7e} ± {deviation:.4e} {len(times):8d}"


def helloworld(comm: MPI.Intracomm, args: Words = None, verbose: bool = True) -> str:
    """Print a line from each rank, in order."""
    options = _parse("helloworld", args)
    rank = f"{comm.rank:{len(str(comm.size - 1))}d}"
    line = f"Hello, World! I am process {rank} of {comm.size} on {MPI.Get_processor_name()}.\n"
    with sync.Sequential(comm):
        if verbose and not options.quiet:
            print(line, end="", flush=True)
    return line


def ringtest(comm: MPI.Intracomm, args: Words = None, verbose: bool = True) -> float:
    """Time a message that goes around all ranks."""
    options = _parse("ringtest", args, size=("n", 1), skip=("s", 0), loop=("l", 1))
    rank, size, data = comm.rank, comm.size, bytes(options.size)
    right, left, received = (rank + 1) % size, (rank - 1) % size, bytearray(options.size)

    def step() -> None:
        if rank == 0:
            comm.Sendrecv(data, right, 0, received, left, 0)
        else:
            comm.Recv(received, left, 0)
            comm.Send(received, right, 0)

    comm.Barrier()
    seconds = sum(_time(step, options.skip, options.loop))
    if verbose and not options.quiet and rank == 0:
        what = f"{size} processes, {options.size} bytes"
        print(f"time for {options.loop} loops = {seconds:g} seconds ({what})", flush=True)
    return seconds


def pingpong(comm: MPI.Intracomm, args: Words = None, verbose: bool = True) -> None:
    """Time messages between ranks 0 and 1: buffers, pickles or pickles with out-of-band buffers."""
    options = _parse(
        "pingpong",
        args,
        min_size=("m", 1),
        max_size=("n", 1 << 26),
        skip=("s", 100),
        loop=("l", 10000),
        pickle=("p", False),
        outband=("o", False),
    )
    comm = pkl5.Intracomm(comm) if options.outband else comm
    objects, rank, peer = options.pickle or options.outband, comm.rank, 1 - comm.rank
    show = print if verbose and not options.quiet and rank == 0 else str

    def step() -> None:
        for sender in (0, 1):
            if rank == sender:
                comm.send(data, peer) if objects else comm.Send(data, peer)
            else:
                comm.recv(None, peer) if objects else comm.Recv(data, peer)

    if comm.size < 2:
        raise SystemExit("pingpong needs two ranks")
    show("# Size [B]  Bandwidth [MB/s] | Time Mean [s] ± StdDev [s]  Samples")
    for size in _sizes(options.min_size, options.max_size) if rank < 2 else ():
        data = np.zeros(size, np.uint8)
        most = max(10, (1 << 27) // max(size, 1))
        times = _time(step, min(options.skip, most // 10), min(options.loop, most))
        show(_row(size, size / 1e6, [each / 2 for each in times]))


def futures(comm: MPI.Intracomm, args: Words = None, verbose: bool = True) -> None:
    """Time tasks that take an array, on workers that rank 0 spawns."""
    options = _parse(
        "futures",
        args,
        num_workers=("w", 1),
        num_tasks=("t", 50),
        min_size=("m", 0),
        max_size=("n", 1 << 20),
        chunksize=("c", 1),
        skip=("s", 1),
        loop=("l", 10),
        outband=("o", False),
    )
    show = print if verbose and not options.quiet else str
    if comm.rank != 0:
        return

    def step() -> None:
        list(executor.map(np.asarray, items, chunksize=options.chunksize))

    with MPIPoolExecutor(options.num_workers, main=False, use_pkl5=options.outband) as executor:
        show("# Size [B]           Tasks/s | Time Mean [s] ± StdDev [s]  Samples")
        for size in _sizes(options.min_size, options.max_size):
            items = [np.zeros(size, np.uint8)] * options.num_tasks * executor.num_workers
            show(_row(size, len(items), _time(step, options.skip, options.loop)))


def main(args: Words = None) -> None:
    """Run the command that ``args`` or ``sys.argv`` names."""
    commands = {each.__name__: each for each in (helloworld, ringtest, pingpong, futures)}
    parser = argparse.ArgumentParser("python -m mpi4py.bench")
    parser.add_argument("command", choices=commands)
    parser.add_argument("args", nargs=argparse.REMAINDER)
    options = parser.parse_args(args)
    commands[options.command](MPI.COMM_WORLD, options.args)


if __name__ == "__main__":
    main()
