"""The jobs of one pytest session: start them on demand, and keep the idle ones for reuse.

A job is reused only after a test in which no rank failed, hung or died. Each test still gets a new
world, because the ranks leave and join again. New jobs are forked from one template, unless they
need an environment of their own.
"""

import contextlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from aiompi.config import PREFIX
from aiompi.testing.cases import Case, RunPytest, output_file
from aiompi.testing.covering import coverage_arguments
from aiompi.testing.job import Job
from aiompi.testing.launching import Template
from aiompi.testing.options import Options
from aiompi.testing.outcome import Outcome
from aiompi.testing.plugin import STALE_ERRORS

MOST_IDLE_RANKS = 32
"""Each idle rank is a Python process with pytest and numpy loaded."""
SETTLE = 3.0
"""Seconds for the other ranks to end after a failure. pytest is slow to format their own."""


@dataclass
class _Entry:
    job: Job
    directory: Path


class Roster:
    """Runs tests on real processes."""

    def __init__(self, config: pytest.Config) -> None:
        self._stale_errors = config.stash[STALE_ERRORS]
        self._template: Template | None = None
        self._templates = contextlib.ExitStack()
        self._config = config
        self._temp: pytest.TempPathFactory = vars(config)["_tmp_path_factory"]
        self._idle: dict[object, _Entry] = {}  # The longest unused comes first.
        self._serial = itertools.count()

    def run(self, item: pytest.Item, options: Options) -> tuple[Outcome, list[tuple[str, str]]]:
        """Run ``item``; return how it ended, and the ranks' output as report sections."""
        # aiompi reads its settings at each join. Anything else may be read only at start-up.
        at_start = {name: text for name, text in options.env.items() if not name.startswith(PREFIX)}
        key = (options.size, frozenset(at_start.items()))
        entry = self._idle.pop(key, None)
        if entry is not None and not entry.job.is_ready():
            self._retire([entry])
            entry = None
        entry = entry or self._start(options.size, at_start)
        shared = entry.directory / f"shared{next(self._serial)}"
        outcome = None
        try:
            outcome = entry.job.run(Case(_own_id(item), item.path, options.env, shared), options)
        finally:
            if outcome is None or not outcome.clean:
                self._retire([entry])
        if outcome.clean:
            self._idle[key] = entry
            self._trim()
        for rank, record in outcome.results.items():
            self._stale_errors += [f"rank {rank}: {error}" for error in record.stale_errors]
        return outcome, _take_output(entry)

    def close(self) -> None:
        """End every job."""
        entries = list(self._idle.values())
        self._idle.clear()
        self._template = None
        with self._templates:
            self._retire(entries)

    def _start(self, size: int, env: dict[str, str]) -> _Entry:
        config = self._config
        directory = self._temp.mktemp("ranks")
        capture = config.getoption("capture", "no") != "no"
        args = list(config.invocation_params.args)
        program = RunPytest(args, directory, capture, coverage_arguments())
        # One template serves every size, and numpy has counted its threads before the fork.
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        cwd = config.invocation_params.dir
        if not env and not (self._template and self._template.is_alive()):
            self._template = Template({**os.environ, **threads}, cwd)
            self._templates.callback(self._template.close)
        template = None if env else self._template
        job = Job(
            program,
            size,
            threads | env,
            cwd=cwd,
            echo=not capture,
            template=template,
            settle=SETTLE,
        )
        return _Entry(job, directory)

    def _trim(self) -> None:
        while len(self._idle) > 1 and self._idle_ranks() > MOST_IDLE_RANKS:
            self._retire([self._idle.pop(next(iter(self._idle)))])

    def _idle_ranks(self) -> int:
        return sum(entry.job.size for entry in self._idle.values())

    def _retire(self, entries: list[_Entry]) -> None:
        with contextlib.ExitStack() as stack:
            for entry in entries:
                stack.callback(entry.job.close)
                entry.job.stop()
        for entry in entries:
            self._stale_errors += [
                f"rank {failure.rank}: {failure.summary}"
                for failure in entry.job.failures_between_rounds
            ]


def _own_id(item: pytest.Item) -> str:
    """A test's id, without the group that xdist's ``--dist loadgroup`` appends."""
    if item.config.getoption("loadgroup", False) and item.get_closest_marker("xdist_group"):
        return item.nodeid.rpartition("@")[0] or item.nodeid
    return item.nodeid


def _take_output(entry: _Entry) -> list[tuple[str, str]]:
    sections = []
    for rank in range(entry.job.size):
        for stream in ("stdout", "stderr"):
            path = output_file(entry.directory, rank, stream)
            if path.exists() and (text := path.read_text(errors="replace")):
                path.write_bytes(b"")
                sections.append((f"Captured {stream} on rank {rank}", text))
    return sections
