"""The options of `run_ranks` and of the ``ranks`` marker, checked before any process starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from aiompi._util.arguments import as_int
from aiompi.errors import ArgumentTypeError, ArgumentValueError

DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True)
class RunOptions:
    """How to run one function or test."""

    size: int
    timeout: float
    """Seconds from when every rank has joined; infinite for no limit."""
    on_failure: str
    env: Mapping[str, str]
    """Environment variables for the ranks, including the choice of transport."""

    @classmethod
    def checked(
        cls,
        n: object,
        timeout: object = DEFAULT_TIMEOUT,
        transport: object = None,
        on_failure: object = "abort",
        env: object = None,
    ) -> Self:
        """Check a user's arguments. An error names the bad argument and the valid values."""
        variables = _variables(env)
        if transport is not None:
            if not isinstance(transport, str) or not transport.strip():
                raise ArgumentTypeError(f"transport={transport!r}: expected a name, such as 'tcp'")
            variables["AIOMPI_TRANSPORTS"] = transport
        if on_failure not in ("abort", "continue"):
            raise ArgumentValueError(f"on_failure={on_failure!r}: expected 'abort' or 'continue'")
        return cls(whole_number("n", n, 1, "rank"), _timeout(timeout), str(on_failure), variables)


def whole_number(name: str, value: object, lowest: int, unit: str = "") -> int:
    """Check that the argument ``name`` is an int, not a bool, and at least ``lowest``."""
    number = as_int(value)
    if number is None or isinstance(value, bool):
        raise ArgumentTypeError(f"{name}={value!r}: expected a whole number")
    if number < lowest:
        raise ArgumentValueError(f"{name}={value!r}: expected at least {lowest} {unit}".rstrip())
    return number


def _timeout(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise ArgumentTypeError(f"timeout={timeout!r}: expected a number of seconds, or None")
    if not timeout > 0:
        raise ArgumentValueError(f"timeout={timeout!r}: expected more than 0 seconds, or None")
    return timeout


def _variables(env: object) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise ArgumentTypeError(f"env={env!r}: expected a dict of environment variables")
    variables = {}
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str | int | float):
            raise ArgumentTypeError(
                f"env has {name!r}: {value!r}; expected a name and a string or number"
            )
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise ArgumentValueError(f"env has {name!r}: {value!r}, which no environment can hold")
        variables[name] = str(value)
    return variables
