"""What `submit`, `map` and `run_all` promise, on one rank and on several."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import sys
import threading
import traceback

import numpy as np
import pytest

import aiompi as MPI

pytestmark = pytest.mark.ranks([1, 3], timeout=60)

scratch = np.zeros(1 << 14)
state = {}


def rank():
    return MPI.COMM_WORLD.rank


def place():
    return threading.current_thread().name


async def async_place():
    return place()


def fail(kind, *args):
    raise kind(*args)


def refill(value):
    scratch[:] = value
    return scratch


def inverse(number):
    return 1 / number


async def async_abs(number):
    return abs(number)


async def sends():
    return MPI.stats()[f"{MPI.COMM_WORLD.transport(0)}.p2p.sends"]


async def counted(items):
    for item in items:
        await asyncio.sleep(0)
        yield item


async def listed(results):
    return [each async for each in results]


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Unloadable:
    def __reduce__(self):
        return fail, (OSError, "no such thing here")


class AsyncCallable:
    async def __call__(self):
        return place()


async def test_plain_functions_run_in_a_thread_and_coroutines_on_the_loop(comm):
    async with MPI.Pool(comm) as pool:
        assert (pool is None) == (comm.rank != 0)
        if pool is None:
            return
        assert pool.size == max(1, comm.size - 1)
        assert await pool.submit(int, "ff", base=16) == 255
        assert await pool.submit(place) == "aiompi.Pool"
        wrapped = functools.partial(async_place), AsyncCallable(), lambda: async_place()
        for function in (async_place, *wrapped):
            assert await pool.submit(function) == "MainThread"
        workers = list(range(1, comm.size)) or [0]
        assert await pool.run_all(rank) == workers
        assert set(await asyncio.gather(*(pool.submit(rank) for _ in range(9)))) == set(workers)


async def test_a_failed_task_raises_its_own_exception_and_the_pool_goes_on(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        with pytest.raises(KeyError, match="missing") as raised:
            await pool.submit(fail, KeyError, "missing")
        (note,) = raised.value.__notes__
        assert note.startswith(f"Raised on rank {min(1, comm.size - 1)}, in fail:")
        assert "raise kind(*args)" in note
        for kind in (SystemExit, StopIteration, asyncio.CancelledError, Picky):
            with pytest.raises(MPI.MPIError, match=f"fail raised .*{kind.__name__}"):
                await pool.submit(fail, kind, 1, 2)
        with pytest.raises(ZeroDivisionError):
            await pool.run_all(inverse, 0)
        assert await pool.submit(inverse, 2) == 0.5


async def test_what_cannot_be_pickled_fails_only_its_own_task(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        lock = threading.Lock()
        for call, message in [
            ((str, lock), "an argument of str can't be pickled.*lock"),
            ((lambda: lock,), "the function .*lambda.* can't be pickled.*lock"),
            ((threading.Lock,), "the result can't be pickled.*lock"),
            ((str, Unloadable()), "can't unpickle the task.*no such thing"),
            ((Unloadable,), "the result of Unloadable from rank . can't be unpickled"),
            ((lambda: fail(OSError, threading.Lock()),), "raised OSError: <unlocked"),
        ]:
            with pytest.raises(MPI.MPIError, match=message):
                await pool.submit(*call)
        first, error, last = await listed(pool.map(str, [1, lock, 3], return_exceptions=True))
        assert (first, last) == ("1", "3")
        assert isinstance(error, TypeError)


async def test_arrays_arrive_whole_even_if_the_next_task_overwrites_them(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        matrix = np.asfortranarray(np.arange(1 << 18).reshape(512, -1))
        for array in (matrix, matrix[::2], matrix[:2, :2].copy()):
            result = await pool.submit(np.negative, array)
            assert np.array_equal(result, -array)
            assert result.flags.writeable
        await pool.submit(np.ndarray.fill, matrix, 0)
        assert matrix.any()
        assert await pool.submit(bytes.upper, b"a" * 100_000) == b"A" * 100_000
        results = await listed(pool.map(refill, range(100)))
        assert [set(each) for each in results] == [{number} for number in range(100)]


async def test_map_takes_sync_and_async_iterables_and_batches_quick_tasks(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        for function in (abs, async_abs):
            before = sum(await pool.run_all(sends))
            assert await listed(pool.map(function, range(0, -2000, -1))) == list(range(2000))
            assert sum(await pool.run_all(sends)) - before < 1500
        assert await listed(pool.map(pow, counted([2, 3, 4]), itertools.count(1))) == [2, 9, 64]
        assert await listed(pool.map(abs, [])) == []
        unordered = await listed(pool.map(abs, counted(range(50)), ordered=False))
        assert sorted(unordered) == list(range(50))


async def test_map_reads_only_so_far_ahead_and_never_waits_for_its_source(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        for ahead, bound in [(1, 1), (5, 5), (None, 4 * pool.size + 20)]:
            source = itertools.count()
            async with contextlib.aclosing(pool.map(abs, source, ahead=ahead)) as results:
                assert [await anext(results) for _ in range(20)] == list(range(20))
                await pool.run_all(rank)
            assert next(source) <= 20 + bound

        inbox = asyncio.Queue()
        inbox.put_nowait(27)

        async def fed_back():
            while (number := await inbox.get()) > 1:
                yield number

        async for third in pool.map(lambda number: number // 3, fed_back()):
            inbox.put_nowait(third)
        assert third == 1


async def test_map_raises_an_error_in_its_turn(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        for results in (pool.map(inverse, [1, 2, 0, 4]), pool.map(abs, map(inverse, [1, 2, 0]))):
            assert [await anext(results), await anext(results)] == [1, 0.5]
            with pytest.raises(ZeroDivisionError):
                await anext(results)
            assert await listed(results) == []


async def test_map_shows_a_bar(comm, capsys, monkeypatch):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        await listed(pool.map(abs, range(7), progress=True))
        assert "abs: 100%" in capsys.readouterr().err
        await listed(pool.map(abs, counted(range(7)), progress={"unit": "row"}))
        assert "7row " in capsys.readouterr().err
        assert not [each for each in threading.enumerate() if "tqdm" in type(each).__module__]
        monkeypatch.setitem(sys.modules, "tqdm.auto", None)
        with pytest.raises(MPI.MPIError, match=r"aiompi\[tqdm\]"):
            pool.map(abs, range(7), progress=True)


async def test_the_initializer_runs_first_and_its_failure_ends_the_pool(comm):
    def prepare():
        state["thread"] = threading.get_ident()
        return threading.Lock()

    async def prepare_on_the_loop():
        state["thread"] = "none"

    for initializer, same_thread in [(prepare, True), (prepare_on_the_loop, False)]:
        state.clear()
        async with MPI.Pool(comm, initializer) as pool:
            if pool is not None:
                assert await pool.run_all(is_prepared_thread) == [same_thread] * pool.size
    with pytest.raises(ZeroDivisionError) if comm.rank == 0 else contextlib.nullcontext():
        async with MPI.Pool(comm, functools.partial(inverse, 0)) as pool:
            assert pool is None


def is_prepared_thread():
    return state["thread"] == threading.get_ident()


async def test_bad_arguments_are_refused(comm):
    for arguments, message in [
        ((4,), "Pool.spawn"),
        ((comm, 3), "initializer is 3"),
        ((comm, None, 0), "concurrency is 0"),
        ((comm, None, 1, "2"), "retries is '2'"),
    ]:
        with pytest.raises(MPI.MPIError, match=message):
            MPI.Pool(*arguments)
    with pytest.raises(ValueError, match="n is 0"):
        await MPI.Pool.spawn(0)
    async with MPI.world(allow_pickle=False):
        with pytest.raises(TypeError, match="tasks travel as pickles"):
            await MPI.Pool(comm).__aenter__()
    made = MPI.Pool(comm)
    with pytest.raises(MPI.MPIError, match="inside `async with"):
        await made.submit(rank)
    async with made as pool:
        if pool is not None:
            with pytest.raises(TypeError, match="without calling it"):
                await pool.submit(async_place())
            for iterables, options in [((), {}), ((3,), {}), (([],), {"progress": "yes"})]:
                with pytest.raises(TypeError, match=r"Pool\.map"):
                    pool.map(abs, *iterables, **options)
            with pytest.raises(ValueError, match="ahead is 0"):
                pool.map(abs, [], ahead=0)
            late = pool.map(abs, itertools.count())
    with pytest.raises(MPI.MPIError, match="closed"):
        await made.submit(rank)
    if pool is not None:
        with pytest.raises(MPI.MPIError, match="closed"):
            await anext(late)
    with pytest.raises(MPI.MPIError, match="only once"):
        await made.__aenter__()


async def test_a_task_that_cancels_itself_disturbs_no_other(comm):
    async def meddle(number):
        if number % 50 == 0:
            asyncio.current_task().cancel()
        elif number % 50 == 1:
            await asyncio.sleep(0)
        return number

    async with MPI.Pool(comm) as pool:
        if pool is not None:
            assert await listed(pool.map(meddle, range(300))) == list(range(300))


async def test_a_generator_may_fill_one_array_for_every_item(comm):
    def rows():
        row = np.empty(1 << 14)
        for number in range(12):
            row[:] = number
            yield row

    async with MPI.Pool(comm) as pool:
        if pool is not None:
            assert [each async for each in pool.map(np.mean, rows())] == list(range(12))


variable = contextvars.ContextVar("variable", default=None)


async def exchange_variable(number):
    earlier = variable.get()
    variable.set(number)
    return earlier


def plain_exchange(number):
    earlier = variable.get()
    variable.set(number)
    return earlier


async def test_each_call_has_its_own_copy_of_the_initializers_context(comm):
    for initializer in (plain_exchange, exchange_variable):
        async with MPI.Pool(comm, functools.partial(initializer, 1.0)) as pool:
            for function in (plain_exchange, exchange_variable) if pool else ():
                seen = await listed(pool.map(function, [1] * 100))  # which is equal to 1.0
                seen += [await pool.submit(function, 2) for _ in range(3)]
                assert set(map(repr, seen)) == {"1.0"}


def fail_with_cause():
    try:
        try:
            inverse(0)
        except ZeroDivisionError:
            fail(KeyError, "second")
    except KeyError as error:
        raise ValueError("third") from error


async def test_an_exception_keeps_its_cause_its_context_and_their_tracebacks(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        with pytest.raises(ValueError, match="third") as raised:
            await pool.submit(fail_with_cause)
        chain = [raised.value, raised.value.__cause__, raised.value.__cause__.__context__]
        assert list(map(type, chain)) == [ValueError, KeyError, ZeroDivisionError]
        innermost = [traceback.extract_tb(each.__traceback__)[-1] for each in chain]
        assert [(frame.name, frame.line) for frame in innermost] == [
            ("fail_with_cause", 'raise ValueError("third") from error'),
            ("fail", "raise kind(*args)"),
            ("inverse", "return 1 / number"),
        ]
        assert "ZeroDivisionError" in str(raised.getrepr())


async def test_a_coroutine_sees_no_context_variable_of_an_earlier_task(comm):
    async with MPI.Pool(comm) as pool:
        if pool is not None:
            assert {each async for each in pool.map(exchange_variable, range(500))} == {None}
