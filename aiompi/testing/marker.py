"""The ``ranks`` marker, which runs a test on several ranks.

    @pytest.mark.ranks([1, 3], timeout=30)
    async def test_sum(comm):
        assert await comm.allreduce(1) == comm.size

| Argument | Default | Meaning |
|---|---|---|
| ``n`` | | The number of ranks. A list makes a case for each entry. |
| ``timeout`` | 60 | Seconds from when all ranks have joined, fixtures included; None for none. |
| ``transport`` | | As the launcher's ``--transport``. A list makes a case for each entry. |
| ``on_failure`` | "abort" | With "continue", a rank may be killed or exit without failing it. |
| ``env`` | | Environment variables for the ranks. |
| ``strict`` | False | Every send waits for its receive. |
| ``simulate`` | False | Run the ranks in one process, with `aiompi.testing.simulate`. |
| ``seed`` | 0 | For a simulation. A list makes a case for each entry. |
| ``hosts``, ``latency`` | | For a simulation. |

The marker goes on a ``pytest.param``, a function, a class or a module. The first of these that has
one decides; arguments are not merged. An exception on a surviving rank, or a fault such as
``SIGSEGV``, fails the test even with ``on_failure="continue"``.

Each rank collects the test for itself, so a test's id must be the same in every process. Processes
that passed a test are reused for the next test of the same size. They leave and join again, so
module globals carry over but messages do not. After a failure the other ranks get three seconds to
finish. Then they are cancelled, get two more seconds for their teardown, and are killed.
"""

import dataclasses
import difflib
import itertools
from collections.abc import Sequence
from typing import Any

import pytest

from aiompi.errors import ArgumentTypeError, ArgumentValueError, MPIError
from aiompi.testing.options import RunOptions

SIMULATION_KEYWORDS = ("seed", "hosts", "latency")
KEYWORDS = (
    *("n", "timeout", "transport", "on_failure", "env", "strict", "simulate"),
    *SIMULATION_KEYWORDS,
)
LABELS = {"n": "{}ranks", "transport": "{}", "seed": "seed{}"}
"""The arguments that may be lists, and how an entry shows in a test's id."""
HELP = (
    "ranks(n, timeout=60, transport=None, on_failure='abort', env=None, strict=False, "
    "simulate=False, seed=0, hosts=None, latency=None): run the test on n processes, or simulated "
    "ranks, that form an aiompi world. A list for n, transport or seed makes a case for each entry."
)


def marker_of(item: pytest.Item) -> pytest.Mark | None:
    """The marker that applies to ``item``, if it is a test function that has one."""
    if not isinstance(item, pytest.Function):
        return None
    callspec = getattr(item, "callspec", None)
    return _last(callspec.marks if callspec else ()) or item.get_closest_marker("ranks")


def options_of(mark: pytest.Mark) -> RunOptions:
    """The options in one case's marker. Raises `MPIError` for a bad argument."""
    arguments = _case_arguments(mark)
    for name in SIMULATION_KEYWORDS:
        if name in arguments:
            raise ArgumentValueError(f"{name}= needs simulate=True")
    strict = arguments.pop("strict", None)
    options = RunOptions.checked(**arguments)
    if strict is None:
        return options
    return dataclasses.replace(options, env={**options.env, "AIOMPI_STRICT": str(bool(strict))})


def is_simulated(mark: pytest.Mark) -> bool:
    """Whether the marker asks for simulated ranks, and not for processes."""
    return bool(mark.kwargs.get("simulate"))


def simulation_arguments(mark: pytest.Mark) -> dict[str, Any]:
    """One case's marker as keyword arguments of `simulate`. Raises `MPIError` for a bad one."""
    arguments = _case_arguments(mark)
    if arguments.pop("transport", None) is not None:
        raise ArgumentValueError("transport= has no meaning with simulate=True")
    return {"ranks": arguments.pop("n"), **arguments}


def _case_arguments(mark: pytest.Mark) -> dict[str, Any]:
    arguments = _arguments(mark)
    arguments.pop("simulate", None)
    for name in LABELS:
        if _is_list(arguments.get(name)):
            raise ArgumentValueError(
                f"{name}={arguments[name]!r}: a list needs at least one entry, and a marker that "
                "is there before the test is collected"
            )
    return arguments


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
    lists = {name: arguments[name] for name in LABELS if _is_list(arguments.get(name))}
    if not lists:
        return []
    choices = (dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values()))
    return [
        pytest.param(
            id="-".join(LABELS[name].format(value) for name, value in choice.items()),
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
