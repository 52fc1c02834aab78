"""What the pytest process and its ranks exchange for one test."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from aiompi.testing.link import Link
from aiompi.testing.messages import Program

SerializedReport = dict[str, Any]


@dataclass(frozen=True)
class RunPytest(Program):
    """Be a pytest session with the parent's ``args``, keeping files in ``directory``."""

    args: list[str]
    directory: Path
    capture: bool
    coverage: Mapping[str, Any] | None

    def start(self, become_rank: Callable[[], tuple[Link, Program]]) -> None:
        """Start pytest, fork the ranks from within it, and run each `Case` that is ordered."""
        from aiompi.testing import rank_session  # It brings in numpy; the parent needs none.

        rank_session.run_pytest(self.args, become_rank)

    def serve(self, link: Link) -> None:
        """Send this rank's output to its files. pytest, which is running, does the rest."""
        if self.capture:
            for descriptor, stream in ((1, "stdout"), (2, "stderr")):
                with output_file(self.directory, link.rank, stream).open("ab") as file:
                    os.dup2(file.fileno(), descriptor)


@dataclass(frozen=True)
class Case:
    """The order to run one test."""

    nodeid: str
    path: Path
    env: Mapping[str, str]
    shared_tmp_path: Path


class RecordedWarning(NamedTuple):
    """A warning, with its class reduced to a name that needs no import."""

    category: str
    text: str
    filename: str
    lineno: int


@dataclass
class Record:
    """What one rank has to say about one test."""

    reports: list[SerializedReport] = field(default_factory=list)
    warnings: list[RecordedWarning] = field(default_factory=list)
    stale_errors: list[str] = field(default_factory=list)
    """Errors in tearing down the class or module of an earlier test, which are not this one's."""


def output_file(directory: Path, rank: int, stream: str) -> Path:
    """Where a rank's ``stdout`` or ``stderr`` goes: a file, so that it outlasts a crash."""
    return directory / f"rank{rank}.{stream}"
