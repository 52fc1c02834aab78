"""`run_ranks`: call one function on every rank of a new job, from a running event loop.

A separate thread controls the job, so the caller's loop never waits for a process.
"""

import asyncio
import contextlib
import importlib
import importlib.machinery
import importlib.util
import io
import pickle
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, Literal, Self, TypeVar

from aiompi.errors import ArgumentTypeError, MPIError, ProcFailedError
from aiompi.testing.control import BecomeRank, ParentChannel, RankDone, RankFailure, RankJoined
from aiompi.testing.job import RankJob, RoundOutcome
from aiompi.testing.options import DEFAULT_TIMEOUT, RunOptions

MAIN_ALIAS = "__aiompi_main__"
"""The name of the caller's script on a rank, so that its ``__main__`` block does not run."""

_loading: list[str] = []


@dataclass(frozen=True)
class PickledCall:
    """A pickled object, with the file and package of each module that it refers to.

    Pickle refers to a function by its module's name. Another process cannot import a script
    (``__main__``), or a test module that pytest loaded by path, by that name alone.
    """

    data: bytes
    sources: dict[str, tuple[str, str | None]]

    @classmethod
    def of(cls, obj: object) -> Self:
        """Pickle ``obj``, raising whatever pickle does."""
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(obj)
        return cls(buffer.getvalue(), pickler.sources)

    def open(self) -> Any:
        """On a rank: load the modules that the object needs, and then the object."""
        for name, (path, package) in self.sources.items():
            if name in ("__main__", MAIN_ALIAS):
                if MAIN_ALIAS not in sys.modules:
                    sys.modules["__main__"] = _load(MAIN_ALIAS, path, package)
            elif not _is_importable(name, path):
                _provide_parents(name)
                _load(name, path, package)
        return pickle.loads(self.data)


def load_reply(data: bytes) -> Any:
    """In the caller: unpickle what a rank sent, which may be of a class in the caller's script."""
    return _ReplyUnpickler(io.BytesIO(data)).load()


def refuse_while_loading() -> None:
    """Stop a script without a ``__main__`` guard from starting ranks recursively."""
    if _loading:
        raise MPIError(
            f"run_ranks was called while a rank was importing {_loading[-1]}; "
            'put the call under `if __name__ == "__main__":`'
        )


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.sources: dict[str, tuple[str, str | None]] = {}

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type | FunctionType) and (module := sys.modules.get(obj.__module__)):
            path = getattr(module, "__file__", None) or "<none>"
            if not path.startswith("<"):
                self.sources[obj.__module__] = (path, module.__package__)
            elif obj.__module__ == "__main__":
                raise pickle.PicklingError(f"{obj.__qualname__} was not defined in a file")
        return NotImplemented


class _ReplyUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str, /) -> Any:
        return super().find_class("__main__" if module_name == MAIN_ALIAS else module_name, name)


def _is_importable(name: str, path: str) -> bool:
    if name in sys.modules:
        return True
    try:
        spec = importlib.util.find_spec(name)
    except ImportError:
        return False
    return spec is not None and spec.origin in (path, "frozen")


def _provide_parents(name: str) -> None:
    """Pickle imports a module's parents, which need not exist for one that was loaded by path."""
    parent = name.rpartition(".")[0]
    if parent:
        _provide_parents(parent)
        try:
            importlib.import_module(parent)
        except ModuleNotFoundError:
            sys.modules[parent] = ModuleType(parent)


def _load(name: str, path: str, package: str | None) -> ModuleType:
    # The loader is named because a script's file need not end in .py.
    loader = importlib.machinery.SourceFileLoader(name, path)
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__loader__, module.__package__ = path, loader, package
    _loading.append(path)
    try:
        loader.exec_module(module)
    finally:
        _loading.pop()
    return module


T = TypeVar("T")


async def run_ranks(
    main: Callable[..., Awaitable[T]],
    n: int,
    *args: object,
    timeout: float | None = DEFAULT_TIMEOUT,
    transport: str | None = None,
    on_failure: Literal["abort", "continue"] = "abort",
    env: Mapping[str, str] | None = None,
) -> list[T]:
    """Run ``await main(comm, *args)`` on ``n`` new processes, and return their results.

    The call does not block the event loop, and may be made on a rank. A script must make it under
    ``if __name__ == "__main__":``. However it ends, its processes and files are gone by then.

    Args:
        main: An async function. It is pickled, so it must be defined at the top level of a module
            or script, not in a notebook or at the interactive prompt.
        n: The number of ranks.
        *args: More arguments for ``main``. They and the results are pickled too.
        timeout: Seconds from when all ranks have joined, or None for no limit.
        transport: As the launcher's ``--transport``.
        on_failure: With "continue", the other ranks run to their end after a failure. A rank that
            was killed or exited is then no error: its result is a `ProcFailedError`.
        env: Environment variables to add on the ranks.

    Returns:
        The results of ``main``, in rank order.

    Raises:
        Exception: The first exception of a rank, with a note that gives the rank and its traceback.
            One that cannot be pickled becomes an `MPIError` with that note.
        ProcFailedError: A rank died.
        TimeoutError: The timeout passed. The message says what each rank waits for.
        MPIError: An argument is invalid, or cannot be pickled.

    If cancelled, it cancels ``main`` on every rank, and kills the ranks that still run two seconds
    later.
    """
    refuse_while_loading()
    options = RunOptions.checked(n, timeout, transport, on_failure, env)
    pickled_call = _pack(main, args)
    job = RankJob(_RunRanksProgram(), options.size, options.env)

    def drive() -> RoundOutcome:
        with contextlib.closing(job):
            return job.run(pickled_call, options)

    executor = ThreadPoolExecutor(1, "aiompi-run-ranks")
    driving = asyncio.get_running_loop().run_in_executor(executor, drive)
    executor.shutdown(wait=False)
    try:
        await asyncio.wait([driving])
    except asyncio.CancelledError:
        job.cancel()
        while not driving.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([driving])
        driving.exception()  # Retrieved, so that asyncio doesn't log it.
        raise
    return _results(driving.result())


def _pack(main: object, args: tuple[object, ...]) -> PickledCall:
    if not callable(main):
        raise ArgumentTypeError(
            f"run_ranks: main={main!r}: expected an async function, not yet called"
        )
    try:
        return PickledCall.of((main, args))
    except Exception as error:
        raise ArgumentTypeError(
            f"run_ranks can't pickle {getattr(main, '__qualname__', main)} and its arguments for "
            f"the ranks: {error}. Functions and classes must be at the top of a module or script."
        ) from error


def _results(outcome: RoundOutcome) -> list[Any]:
    cause = outcome.cause
    error: BaseException
    if outcome.crash is not None:
        error, cause = ProcFailedError(f"run_ranks: {outcome.crash}", outcome.dead), None
    elif cause is not None:
        error = _rebuild(cause)
    elif outcome.stall is not None:
        error = TimeoutError(f"run_ranks {outcome.stall}")
    else:
        return [
            load_reply(outcome.results[rank])
            if rank in outcome.results
            else ProcFailedError(f"rank {rank} died", [rank])
            for rank in range(outcome.size)
        ]
    if others := outcome.other_failures(cause):
        error.add_note(f"Other failures:\n{others}")
    raise error


def _rebuild(failure: RankFailure) -> BaseException:
    pickled, formatted = failure.detail
    error: BaseException = MPIError(f"rank {failure.rank} raised {failure.summary}")
    # Any exception class may fail to unpickle; the summary and traceback are enough.
    with contextlib.suppress(Exception):
        error = load_reply(pickled)
    error.add_note(f"Raised on rank {failure.rank}:\n{formatted.rstrip()}")
    return error


class _RunRanksProgram:
    """The `RankProgram` of `run_ranks`."""

    def start(self, become_rank: BecomeRank) -> None:
        from aiompi.runtime import run  # Before the fork, so that it is imported only once.

        channel, _ = become_rank()
        for pickled_call in channel.requests():
            call = _MainCall(channel)
            try:
                main, args = pickled_call.open()
                run(call.make, main, args)
            except BaseException as error:
                call.report(error)
            channel.send(RankDone(call.result))


class _MainCall:
    def __init__(self, channel: ParentChannel) -> None:
        self.result = b""
        self._channel = channel
        self._reported = False

    async def make(
        self, comm: object, main: Callable[..., Awaitable[object]], args: tuple[object, ...]
    ) -> None:
        self._channel.task = asyncio.current_task()
        self._channel.send(RankJoined())
        try:
            self.result = _pickle_result(await main(comm, *args))
        except Exception as error:
            self.report(error)  # Before any peer can fail because of it.
            raise

    def report(self, error: BaseException) -> None:
        if self._reported:
            return
        self._reported = True
        pickled = b""
        # A SystemExit or CancelledError of a rank must not act as the caller's own.
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):
                pickled = pickle.dumps(error)
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        formatted = "".join(traceback.format_exception(type(error), error, own_frames))
        self._channel.send(RankFailure.of(self._channel.rank, error, (pickled, formatted)))


def _pickle_result(result: object) -> bytes:
    try:
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise ArgumentTypeError(
            f"run_ranks can't pickle the {type(result).__name__} that main returned: {error}"
        ) from error
