"""`JobPool`: starts the jobs of one pytest session on demand, and keeps idle ones for reuse.

A job is reused only after a test in which no rank failed, hung or died. Each test still gets a new
world, because the ranks leave and join again. New jobs come from one `ForkServer`, unless they need
an environment of their own.
"""

import contextlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from aiompi.config import PREFIX
from aiompi.testing.cases import CaseRequest, SessionOptions, coverage_arguments, output_file
from aiompi.testing.control import BecomeRank
from aiompi.testing.fork_server import ForkServer
from aiompi.testing.job import RankJob, RoundOutcome
from aiompi.testing.options import RunOptions

MAX_IDLE_RANKS = 32
"""Each idle rank is a Python process with pytest and numpy loaded."""
SETTLE_TIMEOUT = 3.0
"""Seconds for the other ranks to finish after a failure. pytest formats failures slowly."""


class _PytestProgram(SessionOptions):
    """The `RankProgram` that makes each rank a pytest session."""

    def start(self, become_rank: BecomeRank) -> None:
        from aiompi.testing import rank_session  # It imports numpy, which the parent does not need.

        rank_session.run_pytest(self.args, become_rank)


@dataclass
class _PooledJob:
    job: RankJob
    directory: Path


class JobPool:
    """Runs tests on real processes."""

    def __init__(self, config: pytest.Config, teardown_errors: list[str]) -> None:
        self._teardown_errors = teardown_errors
        self._fork_server: ForkServer | None = None
        self._fork_servers = contextlib.ExitStack()
        self._config = config
        self._temp: pytest.TempPathFactory = vars(config)["_tmp_path_factory"]
        self._idle: dict[object, _PooledJob] = {}  # Least recently used first.
        self._serial = itertools.count()

    def run(
        self, item: pytest.Item, options: RunOptions
    ) -> tuple[RoundOutcome, list[tuple[str, str]]]:
        """Run ``item``; return how it ended, and the ranks' output as report sections."""
        # aiompi reads its settings at each join. Anything else may be read only at start-up.
        at_start = {name: text for name, text in options.env.items() if not name.startswith(PREFIX)}
        key = (options.size, frozenset(at_start.items()))
        entry = self._idle.pop(key, None)
        if entry is not None and not entry.job.is_ready():
            self._close_jobs([entry])
            entry = None
        entry = entry or self._start(options.size, at_start)
        shared = entry.directory / f"shared{next(self._serial)}"
        outcome = None
        try:
            outcome = entry.job.run(
                CaseRequest(_own_id(item), item.path, options.env, shared), options
            )
        finally:
            if outcome is None or not outcome.clean:
                self._close_jobs([entry])
        if outcome.clean:
            self._idle[key] = entry
            self._trim()
        for rank, record in outcome.results.items():
            self._teardown_errors += [f"rank {rank}: {error}" for error in record.teardown_errors]
        return outcome, _take_output(entry)

    def close(self) -> None:
        """End every job."""
        entries = list(self._idle.values())
        self._idle.clear()
        self._fork_server = None
        with self._fork_servers:
            self._close_jobs(entries)

    def _start(self, size: int, env: dict[str, str]) -> _PooledJob:
        config = self._config
        directory = self._temp.mktemp("ranks")
        capture = config.getoption("capture", "no") != "no"
        args = list(config.invocation_params.args)
        program = _PytestProgram(args, directory, capture, coverage_arguments())
        # One fork server serves every size, and numpy reads this variable before the fork.
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        cwd = config.invocation_params.dir
        if not env and not (self._fork_server and self._fork_server.is_alive()):
            self._fork_server = ForkServer({**os.environ, **threads}, cwd)
            self._fork_servers.callback(self._fork_server.close)
        fork_server = None if env else self._fork_server
        job = RankJob(
            program,
            size,
            threads | env,
            cwd=cwd,
            echo=not capture,
            fork_server=fork_server,
            settle=SETTLE_TIMEOUT,
        )
        return _PooledJob(job, directory)

    def _trim(self) -> None:
        while len(self._idle) > 1 and self._idle_ranks() > MAX_IDLE_RANKS:
            self._close_jobs([self._idle.pop(next(iter(self._idle)))])

    def _idle_ranks(self) -> int:
        return sum(entry.job.size for entry in self._idle.values())

    def _close_jobs(self, entries: list[_PooledJob]) -> None:
        with contextlib.ExitStack() as stack:
            for entry in entries:
                stack.callback(entry.job.close)
                entry.job.stop()
        for entry in entries:
            self._teardown_errors += [
                f"rank {failure.rank}: {failure.summary}"
                for failure in entry.job.failures_between_rounds
            ]


def _own_id(item: pytest.Item) -> str:
    """A test's id, without the group that xdist's ``--dist loadgroup`` appends."""
    if item.config.getoption("loadgroup", False) and item.get_closest_marker("xdist_group"):
        return item.nodeid.rpartition("@")[0] or item.nodeid
    return item.nodeid


def _take_output(entry: _PooledJob) -> list[tuple[str, str]]:
    sections = []
    for rank in range(entry.job.size):
        for stream in ("stdout", "stderr"):
            path = output_file(entry.directory, rank, stream)
            if path.exists() and (text := path.read_text(errors="replace")):
                path.write_bytes(b"")
                sections.append((f"Captured {stream} on rank {rank}", text))
    return sections
