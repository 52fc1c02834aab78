"""The arguments of `simulate`, checked before any rank starts."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any, Self

from aiompi.collectives.selection import parse_forced
from aiompi.config import PREFIX, Settings
from aiompi.errors import ArgumentTypeError, ArgumentValueError
from aiompi.testing.options import DEFAULT_TIMEOUT, RunOptions, whole_number


@dataclasses.dataclass(frozen=True)
class Scenario:
    """Everything that decides a run, besides its program."""

    size: int
    seed: int
    settings: Settings
    hosts: int | tuple[int, ...] | None
    latency: float | None
    timeout: float
    on_failure: str
    allow_pickle: bool

    @classmethod
    def checked(
        cls,
        ranks: object,
        *,
        seed: object = 0,
        strict: object = None,
        hosts: object = None,
        latency: object = None,
        env: object = None,
        timeout: object = DEFAULT_TIMEOUT,
        on_failure: object = "abort",
        allow_pickle: object = True,
    ) -> Self:
        """Check a user's arguments. An error names the bad argument and the valid values."""
        size = whole_number("ranks", ranks, 1)
        options = RunOptions.checked(size, timeout=timeout, on_failure=on_failure, env=env)
        for name in options.env:
            if not name.startswith(PREFIX):
                raise ArgumentValueError(
                    f"env has {name!r}; simulated ranks share this process's environment, "
                    f"so only {PREFIX}* settings can be given"
                )
        inherited = {name: os.environ[name] for name in os.environ if name.startswith(PREFIX)}
        settings = Settings.from_environment({**inherited, **options.env})
        parse_forced(settings.algorithms)
        if strict is not None:
            settings = settings._replace(strict=bool(strict))
        return cls(
            size=size,
            seed=whole_number("seed", seed, 0),
            settings=settings,
            hosts=_hosts(hosts, size),
            latency=_latency(latency),
            timeout=options.timeout,
            on_failure=options.on_failure,
            allow_pickle=bool(allow_pickle),
        )

    def __str__(self) -> str:
        strict = ", strict=True" if self.settings.strict else ""
        return f"ranks={self.size}, seed={self.seed}{strict}"


def _hosts(hosts: Any, size: int) -> int | tuple[int, ...] | None:
    if hosts is None:
        return None
    if not isinstance(hosts, Iterable):
        return whole_number("hosts", hosts, 1)
    numbers = tuple(whole_number(f"hosts[{rank}]", host, 0) for rank, host in enumerate(hosts))
    if len(numbers) != size:
        raise ArgumentValueError(
            f"hosts has {len(numbers)} entries; expected one for each of {size} ranks, or a count"
        )
    return numbers


def _latency(latency: object) -> float | None:
    if latency is None:
        return None
    if isinstance(latency, bool) or not isinstance(latency, int | float):
        raise ArgumentTypeError(f"latency={latency!r}: expected a number of seconds, or None")
    if not 0 <= latency < math.inf:
        raise ArgumentValueError(f"latency={latency!r}: expected 0 or more seconds, and finite")
    return float(latency)
