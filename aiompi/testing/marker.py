"""The ``ranks`` marker: which one applies to a test, what it says, and its lists as cases.

The closest marker applies whole: a ``pytest.param``'s, the function's, the class's, the module's.
"""

import difflib
import itertools
from collections.abc import Sequence
from typing import Any

import pytest

from aiompi.errors import ArgumentTypeError, ArgumentValueError, MPIError
from aiompi.testing.options import Options

KEYWORDS = ("n", "timeout", "transport", "on_failure", "env")
HELP = (
    "ranks(n, timeout=60, transport=None, on_failure='abort', env=None): run the test on n "
    "processes that form an aiompi world. A list for n or transport makes a case for each entry."
)


def marker_of(item: pytest.Item) -> pytest.Mark | None:
    """The marker that applies to ``item``, if it is a test function that has one."""
    if not isinstance(item, pytest.Function):
        return None
    callspec = getattr(item, "callspec", None)
    return _last(callspec.marks if callspec else ()) or item.get_closest_marker("ranks")


def options_of(mark: pytest.Mark) -> Options:
    """What one case's marker asks for. Raises `MPIError` for a bad argument."""
    arguments = _arguments(mark)
    for name in ("n", "transport"):
        if _is_list(arguments.get(name)):
            raise ArgumentValueError(
                f"{name}={arguments[name]!r}: a list needs at least one entry, and a marker that "
                "is there before the test is collected"
            )
    return Options.checked(**arguments)


def expand_lists(metafunc: pytest.Metafunc) -> None:
    """Multiply each case of a test by the lists in its marker."""
    inherited = metafunc.definition.get_closest_marker("ranks")
    # parametrize multiplies all cases alike, but each pytest.param may have its own marker.
    # So it is shown one case at a time.
    expanded = []
    for calls in [[call] for call in metafunc._calls] or [[]]:
        mark = _last(calls[0].marks if calls else ()) or inherited
        metafunc._calls = calls
        if mark is not None and (cases := _cases(mark)):
            metafunc.parametrize((), cases)
        expanded += metafunc._calls
    metafunc._calls = expanded


def _cases(mark: pytest.Mark) -> list[Any]:
    try:
        arguments = _arguments(mark)
    except MPIError:
        return []  # Reported when the test is set up, so that the rest of its module still runs.
    labels = {"n": "{}ranks", "transport": "{}"}
    lists = {name: arguments[name] for name in labels if _is_list(arguments.get(name))}
    if not lists:
        return []
    choices = (dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values()))
    return [
        pytest.param(
            id="-".join(labels[name].format(value) for name, value in choice.items()),
            marks=pytest.mark.ranks(**(arguments | choice)),
        )
        for choice in choices
    ]


def _arguments(mark: pytest.Mark) -> dict[str, Any]:
    for name in mark.kwargs:
        if name not in KEYWORDS:
            close = difflib.get_close_matches(name, KEYWORDS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(KEYWORDS)}"
            raise ArgumentTypeError(f"there is no argument {name!r}; {hint}")
    if len(mark.args) + ("n" in mark.kwargs) != 1:
        raise ArgumentTypeError(
            f"expected one size or one list of sizes, as in ranks(2) or ranks([1, 3]); "
            f"got {mark.args!r}"
        )
    return {"n": mark.args[0], **mark.kwargs} if mark.args else dict(mark.kwargs)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def _last(marks: Sequence[pytest.Mark]) -> pytest.Mark | None:
    return next((mark for mark in reversed(marks) if mark.name == "ranks"), None)
