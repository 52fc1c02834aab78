"""Reads ``--hosts`` and host files, in Open MPI's and MPICH's spellings, and places the ranks."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from aiompi.errors import ArgumentValueError

# A name never starts with a dash, so the remote shell can't take it for an option.
HOST = re.compile(
    r"(?P<user>\w[\w.-]*@)?"
    r"(?:\[(?P<enclosed>[0-9a-fA-F.]*:[\w:.%]+)\]|(?P<name>\w[\w.-]*))(?::(?P<slots>[^:]*))?"
    r"|(?P<bare>(?:\w[\w.-]*@)?[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*)",
    re.ASCII,
)
SLOTS = ("slots", "cpu", "count")
MOST = ("max_slots", "max-slots", "slots_max", "slots-max")
USER = ("user", "username")
IGNORED = ("binding", "ifhn")
MOST_RANKS = 1 << 20


class Entry(NamedTuple):
    """One mention of a host."""

    host: str
    slots: int
    most: int | None = None


def parse_list(text: str) -> list[Entry]:
    """The entries of ``a:2,b:2``."""
    try:
        entries = [_entry([word]) for word in text.replace(",", " ").split()]
    except ValueError as problem:
        raise ArgumentValueError(f"--hosts {text!r}: {problem}") from None
    if not entries:
        raise ArgumentValueError(f"--hosts {text!r}: expected hosts, such as a:2,b:2")
    return entries


def read_file(path: str) -> list[Entry]:
    """The entries of a host file."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = list(file)
    except OSError as error:
        raise ArgumentValueError(f"can't read the host file {path!r}: {error.strerror}") from None
    entries = []
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise ArgumentValueError(f"{path}, line {number}: not UTF-8 text; save it as that")
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
            try:
                entries.append(_entry(words))
            except ValueError as problem:
                where = f"{path}, line {number} ({line.strip()[:80]!r})"
                raise ArgumentValueError(f"{where}: {problem}") from None
    if not entries:
        raise ArgumentValueError(f"{path} names no host; give one a line, such as `a slots=2`")
    return entries


def _entry(words: list[str]) -> Entry:
    match = HOST.fullmatch(words[0])
    if match is None:
        raise ValueError(f"expected host, host:N or [IPv6]:N, not {words[0][:80]!r}")
    host = match["bare"] or (match["user"] or "") + (match["enclosed"] or match["name"])
    slots = None if match["slots"] is None else _count(match["slots"])
    most = None
    for word in words[1:]:
        key, _, value = word.partition("=")
        if key.lower() in SLOTS:
            if slots is not None:
                raise ValueError("the number of slots is given twice")
            slots = _count(value)
        elif key.lower() in MOST:
            most = _count(value)
        elif key.lower() in USER and "@" not in host and re.fullmatch(r"\w[\w.-]*", value):
            host = f"{value}@{host}"
        elif key.lower() not in IGNORED:
            raise ValueError(f"expected slots=N, max_slots=N or user=NAME, not {word[:80]!r}")
    if slots and most and slots > most:
        raise ValueError(f"slots={slots} is more than max_slots={most}")
    return Entry(host, slots or most or 1, most)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise ValueError(f"expected a number of slots, 1 or more, not {text[:80]!r}")
    return int(text)


def place(entries: list[Entry], ranks: int | None) -> tuple[str, ...]:
    """The host of each rank. The slots are filled in order, and then again from the first."""
    count = ranks or sum(entry.slots for entry in entries)
    if count > MOST_RANKS:
        raise ArgumentValueError(f"{count} ranks: the launcher starts at most {MOST_RANKS}")
    limits: dict[str, int] = {}
    for entry in entries:
        if entry.most is not None:
            limits[entry.host] = limits.get(entry.host, 0) + entry.most
    placed: list[str] = []
    taken: Counter[str] = Counter()
    while len(placed) < count:
        before = len(placed)
        for host, slots, _ in entries:
            share = min(slots, limits.get(host, count) - taken[host], count - len(placed))
            placed += itertools.repeat(host, share)
            taken[host] += share
        if len(placed) == before:
            raise ArgumentValueError(f"-n {count}: max_slots allows only {before} on these hosts")
    return tuple(placed)


def process_mapping(placed: tuple[str, ...]) -> str:
    """``placed`` as a value of ``PMI_process_mapping``."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(placed))}
    runs = (f",({numbers[host]},1,{len(list(run))})" for host, run in itertools.groupby(placed))
    return f"(vector{''.join(runs)})"
