"""Checks `mpi4py.futures` and `mpi4py.util.pool`. It passes with the real mpi4py too."""

import itertools
import os
import pickle
import sys
from concurrent.futures import BrokenExecutor

import numpy as np
from mpi4py import MPI, futures
from mpi4py.util.pool import ThreadPool

state = []


class Point:
    def __init__(self, x):
        self.x = x


def describe(_):
    futures.get_comm_workers().Barrier()  # so that each worker gets one call
    given = globals().get("given"), os.environ.get("GIVEN"), "/given" in sys.path, os.getcwd()
    return futures.get_comm_workers().rank, __name__, state, given


def remember(value):
    state.append(value)


def raises(kind, call, *args):
    try:
        call(*args)
    except kind as error:
        return error
    raise AssertionError(f"{call} did not raise {kind}")


def on_processes():
    options = {"globals": {"given": 1}, "env": {"GIVEN": "2"}, "path": ["/given"], "wdir": "/"}
    with futures.MPIPoolExecutor(2, remember, (5,), **options) as executor:
        assert executor.num_workers == 2
        expected = [(rank, "__worker__", [5], (1, "2", True, "/")) for rank in (0, 1)]
        assert sorted(executor.map(describe, range(2))) == expected
        point = executor.submit(Point, x=3).result()
        assert (type(point), point.x) == (Point, 3)
        array = np.arange(1 << 17).reshape(256, -1)
        assert (executor.submit(np.transpose, array).result() == array.T).all()

        error = raises(ValueError, executor.submit(int, "x").result)
        assert "invalid literal" in str(error.__cause__)
        raises(SystemExit, executor.submit(sys.exit, 3).result)
        raises((pickle.PicklingError, AttributeError), executor.submit(lambda: 1).result)
        raises(pickle.PicklingError, executor.submit(eval, "lambda: 1").result)

        powers = [2**n for n in range(20)]
        for chunksize, buffersize in itertools.product((1, 3), (None, 2)):
            options = {"chunksize": chunksize, "buffersize": buffersize}
            assert list(executor.map(pow, [2] * 20, range(20), **options)) == powers
        rows = ((2, n) for n in range(20))
        assert sorted(executor.starmap(pow, rows, chunksize=3, unordered=True)) == powers
        assert next(executor.map(abs, itertools.count(-4), buffersize=2)) == 4
        pending = [executor.submit(abs, -n) for n in range(10)]
    assert futures.compose(futures.collect(pending), sum).result(0) == 45
    raises(RuntimeError, executor.submit, abs, 1)


def on_threads():
    started, gate = futures.Future(), futures.Future()
    executor = futures.ThreadPoolExecutor(1)
    first = executor.submit(lambda: started.set_result(None) or gate.result())
    started.result()
    second = executor.submit(abs, 1)
    raises(TimeoutError, next, executor.map(abs, [1], timeout=0))
    executor.shutdown(wait=False, cancel_futures=True)
    gate.set_result(7)
    assert (first.result(), second.cancelled()) == (7, True)

    with futures.ThreadPoolExecutor(2, int, ("x",)) as executor:
        raises(BrokenExecutor, lambda: executor.submit(abs, 1).result())
        raises(BrokenExecutor, executor.submit, abs, 1)

    failed, other = futures.Future(), futures.Future()
    recovered = futures.compose(futures.collect([failed, other]), excepthook=type)
    failed.set_exception(KeyError())
    assert (recovered.result(0), other.cancelled()) == (KeyError, True)

    seen = []
    with ThreadPool(2) as pool:
        assert pool.map(abs, range(-9, 0)) == list(range(9, 0, -1))
        assert pool.starmap_async(pow, [(2, 3)], callback=seen.append).get() == [8]
        result = pool.apply_async(
            int, ("x",), error_callback=lambda error: seen.append(type(error))
        )
        result.wait()
        assert (result.successful(), seen) == (False, [[8], ValueError])
        assert sorted(pool.imap_unordered(abs, [-1, -2, -3], 2)) == [1, 2, 3]
    pool.join()


if __name__ == "__main__":
    assert MPI.COMM_WORLD.rank == 0
    on_processes()
    on_threads()
    print("passed")
