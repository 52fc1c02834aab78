"""Every ``AIOMPI_*`` setting, declared once with its parser, default and meaning."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from aiompi.errors import ArgumentValueError

T = TypeVar("T")

PREFIX = "AIOMPI_"
KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
OFI_CALLS = ("tagged", "multi_recv", "rma", "atomics", "inject")
OFI_FEATURES = (*OFI_CALLS, "immediate", "wait_fd", "av_table")
OFI_REGISTRATION = ("local", "virt_addr", "allocated", "prov_key", "endpoint")


def size_between(low: int, high: int) -> Callable[[str], int]:
    """A parser of byte counts such as ``4096``, ``64K`` or ``1 MiB``."""

    def parse(text: str) -> int:
        match = re.fullmatch(r"(\d+)\s*(?:([kmg])i?)?b?", text.lower())
        size = int(match[1]) * {None: 1, "k": KIB, "m": MIB, "g": GIB}[match[2]] if match else -1
        if not low <= size <= high:
            raise ValueError(f"a size from {low} to {high} bytes, with K, M or G if you like")
        return size

    return parse


def seconds(text: str) -> float:
    """Parse a duration that is not negative."""
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) or math.isinf(float(text)):
        raise ValueError("a number of seconds, such as 10 or 0.5")
    return float(text)


def time_limit(text: str) -> float:
    """Parse how long to wait for another host."""
    if not 1 <= seconds(text) <= 86400:
        raise ValueError("a number of seconds from 1 to 86400")
    return float(text)


def whole_number(text: str) -> int:
    """Parse a number that is not negative."""
    if not text.isdecimal():
        raise ValueError("a whole number")
    return int(text)


def switch(text: str) -> bool:
    """Parse an on/off value."""
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


def names(text: str) -> tuple[str, ...]:
    """Parse a list with commas, dropping repeats."""
    found = tuple(dict.fromkeys(text.replace(",", " ").split()))
    if not found:
        raise ValueError("names with commas between them, such as shm,tcp")
    return found


def names_among(choices: tuple[str, ...]) -> Callable[[str], tuple[str, ...]]:
    """A parser of lists of ``choices``, in any case."""

    def parse(text: str) -> tuple[str, ...]:
        found = tuple(dict.fromkeys(text.lower().replace(",", " ").split()))
        if not found or not set(found) <= set(choices):
            raise ValueError(f"any of {', '.join(choices)}, with commas between them")
        return found

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    """A parser of one of ``choices``, in any case."""

    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def count_between(low: int, high: int) -> Callable[[str], int]:
    """A parser of whole numbers."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise ValueError(f"a whole number from {low} to {high}")
        return int(text)

    return parse


_declared: list[tuple[Callable[[str], Any], str]] = []


def setting(default: T, parse: Callable[[str], T], meaning: str) -> T:
    """Declare the next field of `Settings`."""
    _declared.append((parse, meaning))
    return default


# Not a dataclass: importing `dataclasses` would cost every rank 150 KiB.
class Settings(NamedTuple):
    """The settings of one rank. Field ``x`` is read from ``AIOMPI_X``."""

    transports: tuple[str, ...] = setting(
        (), names, "Allowed transports, most preferred first. Unset: shm, ofi on a fabric, tcp."
    )
    budget: int = setting(
        64 * MIB,
        size_between(0, 1024 * GIB),
        "Memory that a rank keeps for unexpected messages, shared among all senders.",
    )
    eager_limit: int = setting(
        64 * KIB,
        size_between(0, 64 * KIB),
        "The largest message that is sent without waiting for its receive.",
    )
    slice_size: int = setting(
        512 * KIB,
        size_between(64, 16 * MIB),
        "The most that is copied, reduced or written between two checks of the clock.",
    )
    ring_size: int = setting(
        256 * KIB,
        size_between(4 * KIB, 64 * MIB),
        "Shared memory for each direction of a pair, rounded up to a power of two.",
    )
    single_copy: bool = setting(
        True, switch, "Whether ranks on one host copy large messages between their buffers."
    )
    spin: float = setting(
        200e-6, seconds, "The longest time that a waiting rank polls before it sleeps."
    )
    progress: bool = setting(
        True, switch, "Whether a thread advances communication while the program computes."
    )
    mpi4py: bool = setting(
        False,
        switch,
        "Whether `import mpi4py` gives aiompi's own in the launcher's ranks. `--mpi4py` sets it.",
    )
    grace: float = setting(
        10.0, seconds, "How long a cancelled rank flushes its sends. `--grace` sets it."
    )
    stall_after: float = setting(
        0.0, seconds, "How long an operation may wait before it is reported. 0 is for ever."
    )
    interface: tuple[str, ...] = setting(
        (), names, "Interfaces or networks to listen on, such as `eth1` or `10.1.0.0/16`, or `all`."
    )
    rails: int = setting(
        16, count_between(1, 16), "The most network cards over which a long message is striped."
    )
    tls: str = setting(
        "auto",
        one_of("auto", "always", "off"),
        "Which TCP connections are encrypted: those that leave the host, all, or none.",
    )
    host_timeout: float = setting(
        30.0, time_limit, "How long another host may give no answer before it counts as lost."
    )
    join_timeout: float = setting(
        300.0, time_limit, "How long a rendezvous waits for every rank to arrive."
    )
    rank: int | None = setting(None, whole_number, "This process's rank, without a launcher.")
    size: int | None = setting(None, whole_number, "The number of ranks, without a launcher.")
    rendezvous: str = setting("", str, "The `host:port` at which rank 0 meets the others.")
    secret: str = setting("", str, "The secret that admits a rank.")
    libpmix: str = setting("", str, "The PMIx library to load. Unset: the launcher's.")
    name_directory: str = setting(
        "", str, "Where published names are kept. Unset: one for each user and host."
    )
    strict: bool = setting(
        False, switch, "Whether every send waits for its receive, to expose reliance on buffering."
    )
    algorithms: tuple[str, ...] = setting(
        (), names, "Collective algorithms to force, such as `allreduce=ring,bcast=binomial`."
    )
    libfabric: str = setting("", str, "The libfabric library to load. Unset: the system's.")
    ofi_provider: str = setting(
        "", str, "The libfabric provider, such as `tcp;ofi_rxm`. Unset: the best one."
    )
    ofi_domains: tuple[str, ...] = setting(
        (), names, "The fabric's cards to use, such as `mlx5_[01]`. Unset: the fastest."
    )
    ofi_disable: tuple[str, ...] = setting(
        (), names_among(OFI_FEATURES), "Features of the provider to do without."
    )
    ofi_registration: tuple[str, ...] = setting(
        (), names_among(OFI_REGISTRATION), "Rules for registering memory to keep, needed or not."
    )
    ofi_message_size: int | None = setting(
        None,
        size_between(256, 128 * KIB),
        "The longest active message on libfabric. Unset: what suits the provider.",
    )
    ofi_buffers: int = setting(
        8, count_between(2, 1024), "How many buffers are posted for active messages."
    )
    ofi_buffer_size: int = setting(
        MIB, size_between(KIB, 64 * MIB), "The size of each buffer for active messages."
    )
    ofi_chunk_size: int = setting(
        MIB,
        size_between(64, GIB),
        "The most that one libfabric read, write or tagged send moves.",
    )

    def __repr__(self) -> str:
        return f"Settings({self.without_secret().variables()})"

    def without_secret(self) -> Self:
        """These settings as they may be shown."""
        return self._replace(secret=self.secret and "(hidden)")

    def variables(self) -> dict[str, str]:
        """The variables that give these settings, without those of defaults."""
        found = {}
        for name, value in self._asdict().items():
            if value != self._field_defaults[name]:
                text = ",".join(value) if isinstance(value, tuple) else str(value)
                found[PREFIX + name.upper()] = text
        return found

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> Self:
        """Read the settings; raise `ArgumentValueError` for a bad value or a misspelled name."""
        declared = {name.upper(): parse for name, (parse, _) in DECLARED.items()}
        values: dict[str, Any] = {}
        for variable, text in environ.items():
            name = variable.removeprefix(PREFIX)
            if name == variable or not text.strip():
                continue
            if name in declared:
                try:
                    values[name.lower()] = declared[name](text.strip())
                except ValueError as wanted:
                    raise ArgumentValueError(f"{variable}={text!r}: expected {wanted}") from None
                continue
            # Not at the top: they would slow the start of every launcher.
            import difflib
            import logging

            if close := difflib.get_close_matches(name.upper(), declared, n=1, cutoff=0.8):
                raise ArgumentValueError(
                    f"{variable} is not a setting; did you mean {PREFIX}{close[0]}?"
                )
            logging.getLogger("aiompi").warning("%s is not a setting; ignored", variable)
        return cls(**values)


DECLARED = dict(zip(Settings._fields, _declared, strict=True))
"""The parser and the meaning of each setting."""
