"""What the pytest process and its ranks exchange for one test."""

import gc
from collections.abc import Mapping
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

    def serve(self, link: Link) -> None:
        """Run each `Case` that is ordered."""
        from aiompi.testing import rank_session  # It brings in numpy; the parent needs none.

        # pytest collects garbage several times a session, and need not look through its own code.
        gc.freeze()
        rank_session.serve(self, link)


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
