"""What a rank needs before it deals with other jobs, and the arguments that all such calls take."""

import logging
from typing import Any

from aiompi import config
from aiompi.core.rank import Rank
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.transports import selection

log = logging.getLogger("aiompi")


def be_reachable(owner: Rank) -> None:
    """Start the transports that a job of one rank has done without."""
    if owner.settings.transports or len(owner.connections.transports) > 1:
        return
    for name in ("shm", "tcp"):
        try:
            transport = selection.create(name)
            owner.connections.add_transport(transport)
        except (ImportError, OSError) as error:
            log.warning("transport %r is not available: %s", name, error)
        else:
            owner.engine.watch(transport.fileno())


def text(value: Any, what: str, error_class: int) -> str:
    """``value``, which must be a str."""
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{what} is {value!r}; give a str", error_class)
    return value


def time_limit(hints: dict[str, str], call: str) -> float | None:
    """The seconds that the hint ``timeout`` gives."""
    try:
        return config.seconds(hints["timeout"].strip()) if "timeout" in hints else None
    except ValueError as wanted:
        raise ArgumentValueError(
            f"{call}: info has timeout={hints['timeout']!r}; give {wanted}", ErrorClass.INFO_VALUE
        ) from None
