"""Lets the ranks add to what coverage.py measures in the pytest process, however it was started.

Each rank writes a data file beside the parent's, under a name that ``coverage combine`` and
pytest-cov look for. It appears there only whole, because a rank may be killed at any moment.
"""

import importlib
import os
import shutil
import sys
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

OPTIONS = ("branch", "source", "source_pkgs", "concurrency")
"""Those that a command line may have set. The ranks read the rest from the same file."""


def coverage_arguments() -> dict[str, Any] | None:
    """In the parent: how to measure as this process does, if it does."""
    measurer = getattr(sys.modules.get("coverage"), "Coverage", None)
    if measurer is None or (current := measurer.current()) is None:
        return None
    return {name: current.get_option(f"run:{name}") for name in OPTIONS} | {
        "include": current.config.run_include,
        "omit": current.config.run_omit,
        "config_file": current.config.config_file or False,
        "data_file": os.path.abspath(current.get_option("run:data_file")),
    }


def start_measuring(arguments: Mapping[str, Any] | None, scratch: Path) -> Callable[[], None]:
    """On a rank: begin, and return the way to save what has been measured so far."""
    if arguments is None:
        return lambda: None
    own = {**arguments, "data_file": scratch, "data_suffix": False}
    measurer = importlib.import_module("coverage").Coverage(**own)
    name = uuid.uuid4().hex
    measurer.start()

    def save() -> None:
        # Its warnings, such as for a module that was never imported, are the parent's to give.
        with warnings.catch_warnings(action="ignore"):
            measurer.save()
        if scratch.exists():
            copy = shutil.copy(scratch, f"{arguments['data_file']}-{name}")
            os.replace(copy, f"{arguments['data_file']}.{name}")

    return save
