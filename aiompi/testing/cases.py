"""The data that the pytest process and its ranks exchange: tests, results, output and coverage."""

import importlib
import os
import shutil
import sys
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

SerializedReport = dict[str, Any]


@dataclass(frozen=True)
class SessionOptions:
    """How to start pytest on a rank: with the parent's ``args``, and files in ``directory``."""

    args: list[str]
    directory: Path
    capture: bool
    coverage: Mapping[str, Any] | None


@dataclass(frozen=True)
class CaseRequest:
    """The request to run one test."""

    nodeid: str
    path: Path
    env: Mapping[str, str]
    shared_tmp_path: Path


class RecordedWarning(NamedTuple):
    """A warning. Its class is given by name, so that the parent need not import it."""

    category: str
    text: str
    filename: str
    lineno: int


@dataclass
class CaseResult:
    """The result of one test on one rank."""

    reports: list[SerializedReport] = field(default_factory=list)
    warnings: list[RecordedWarning] = field(default_factory=list)
    teardown_errors: list[str] = field(default_factory=list)
    """Errors in tearing down the class or module of an earlier test."""


def output_file(directory: Path, rank: int, stream: str) -> Path:
    """The file for a rank's ``stdout`` or ``stderr``. Unlike a buffer, it survives a crash."""
    return directory / f"rank{rank}.{stream}"


OPTIONS = ("branch", "source", "source_pkgs", "concurrency")
"""The coverage.py options that a command line can set. The rest are in its config file."""


def coverage_arguments() -> dict[str, Any] | None:
    """In the parent: the arguments of the running coverage.py measurement, if any."""
    coverage_class = getattr(sys.modules.get("coverage"), "Coverage", None)
    if coverage_class is None or (current := coverage_class.current()) is None:
        return None
    return {name: current.get_option(f"run:{name}") for name in OPTIONS} | {
        "include": current.config.run_include,
        "omit": current.config.run_omit,
        "config_file": current.config.config_file or False,
        "data_file": os.path.abspath(current.get_option("run:data_file")),
    }


def start_measuring(arguments: Mapping[str, Any] | None, scratch: Path) -> Callable[[], None]:
    """On a rank: start coverage.py, and return a function that saves the data so far.

    The data file goes beside the parent's, under a name that ``coverage combine`` and pytest-cov
    look for. It is renamed into place, because a rank may be killed at any moment.
    """
    if arguments is None:
        return lambda: None
    own = {**arguments, "data_file": scratch, "data_suffix": False}
    coverage = importlib.import_module("coverage").Coverage(**own)
    name = uuid.uuid4().hex
    coverage.start()

    def save() -> None:
        # The parent gives the warnings, such as for a module that was never imported.
        with warnings.catch_warnings(action="ignore"):
            coverage.save()
        if scratch.exists():
            copy = shutil.copy(scratch, f"{arguments['data_file']}-{name}")
            os.replace(copy, f"{arguments['data_file']}.{name}")

    return save
