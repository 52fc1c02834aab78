"""Reads ``--hosts`` and host files, as other launchers write them, and places the ranks.

A host is named ``[user@]name``, and then `` port=N`` if its remote shell needs a port.
"""

import ipaddress
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aiompi.errors import ArgumentValueError
from aiompi.launch import binding
from aiompi.launch.apps import MOST_RANKS, check_size

# Neither a user nor a name starts with a dash, so the remote shell can't take it for an option.
USER_NAME = r"\w[\w.-]*"
RANGES = r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]"
ADAPTER = r"[a-z]{2,}\d\w*(?::\d+)?"
"""MVAPICH's ``hca[:port]``, such as ``mlx5_0:1``."""
HOST = re.compile(
    rf"(?P<user>{USER_NAME}@)?"
    rf"(?:\[(?P<address>[\w:.%]+)\]|(?P<name>\w(?:[\w.-]|{RANGES})*))"
    rf"(?::(?!{ADAPTER}$)(?P<slots>[^:]*))?(?::{ADAPTER})?",
    re.ASCII,
)
WORD = re.compile(r"(?:\[[^][]*\]|[^\s,])+")
"""Commas and spaces separate words, except in brackets."""
PORT = " port="

# Keys are compared in lower case, and with `_` for `-`.
SLOTS = ("slots", "cpu", "count", "np", "ncpus")
MOST = [name for key in ("slots", "cpu", "count") for name in (f"max_{key}", f"{key}_max")]
USER = ("user", "username", "user_name")
IGNORED = ("ifhn", "gpus", "boards", "sockets", "cores", "sockets_per_board", "cores_per_socket")
LONGEST_LINE = 1 << 20


class HostEntry(NamedTuple):
    """One mention of a host."""

    host: str
    slots: int
    most: int | None = None
    excludes: bool = False
    """Whether it is ``^host``, which removes the other mentions."""


def parse_list(text: str) -> list[HostEntry]:
    """The entries of ``a:2,b:2``, or of ``a 2 b 2``."""
    entries: list[HostEntry] = []
    try:
        _add_line(entries, text, split_on_spaces=True)
    except ValueError as problem:
        raise ArgumentValueError(f"--hosts {text!r}: {problem}") from None
    if not entries:
        raise ArgumentValueError(f"--hosts {text!r}: expected hosts, such as a:2,b:2")
    return _usable(entries, f"--hosts {text!r}")


def read_file(path: str) -> list[HostEntry]:
    """The entries of a host file."""
    entries: list[HostEntry] = []
    for number, line in enumerate(_lines(path), 1):
        if "\0" in line:
            raise ArgumentValueError(f"{path}, line {number}: not UTF-8 text; save it as that")
        try:
            if len(line) > LONGEST_LINE:
                raise ValueError(f"longer than {LONGEST_LINE} characters")
            _add_line(entries, _without_queue(line.partition("#")[0]), split_on_spaces=False)
        except ValueError as problem:
            where = f"{path}, line {number} ({line.strip()[:80]!r})"
            raise ArgumentValueError(f"{where}: {problem}") from None
    if not entries:
        raise ArgumentValueError(f"{path} names no host; give one a line, such as `a slots=2`")
    return _usable(entries, path)


def _lines(path: str) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            yield from iter(lambda: file.readline(LONGEST_LINE + 1), "")
    except OSError as error:
        raise ArgumentValueError(f"can't read the host file {path!r}: {error.strerror}") from None


def _without_queue(line: str) -> str:
    """Of Grid Engine's ``host slots queue processors``, the first two. Any other line as it is."""
    match line.split():
        case [host, slots, queue] | [host, slots, queue, _] if slots.isdecimal():
            if queue.endswith(".q") or _short(queue.partition("@")[2]) == _short(host):
                return f"{host} {slots}"
    return line


def _add_line(entries: list[HostEntry], text: str, *, split_on_spaces: bool) -> None:
    """Append the hosts of one line. Each is followed by its number of slots and its keys."""
    text = "=".join(part.strip() for part in text.split("="))
    text = re.sub(r"\sbinding=\S*", " ", text)  # ignored too, and its value may have commas
    groups: list[list[str]] = []
    end = 0
    for found in WORD.finditer(text):
        word, after_comma, end = found[0], "," in text[end : found.start()], found.end()
        is_host = "=" not in word and not word.isdecimal() and (split_on_spaces or after_comma)
        if is_host or not groups:
            groups.append([])
        groups[-1].append(word)
    for words in groups:
        entries += _entries(*words)
        if len(entries) > MOST_RANKS:
            raise ValueError(f"more than {MOST_RANKS} hosts")


def _entries(first: str, *words: str) -> list[HostEntry]:
    user, names, slots = _parse_host(first.removeprefix("^"))
    most, port = None, ""
    for word in words:
        key, _, value = ("slots", "=", word) if word.isdecimal() else word.partition("=")
        key = key.lower().replace("-", "_")
        if key in SLOTS:
            if slots is not None:
                raise ValueError("the number of slots is given twice")
            slots = _count(value)
        elif key in MOST:
            most = _count(value)
        elif key in USER and not user and re.fullmatch(USER_NAME, value, re.ASCII):
            user = f"{value}@"
        elif key == "port":
            if not (re.fullmatch("[0-9]{1,5}", value) and 0 < int(value) < 65536):
                raise ValueError(f"expected a port from 1 to 65535, not {value[:80]!r}")
            port = f"{PORT}{int(value)}"
        elif key not in IGNORED:
            raise ValueError(
                f"expected N, slots=N, max_slots=N, user=NAME or port=N, not {word[:80]!r}"
            )
    if slots is None:
        slots = 1 if most is None else most
    if most is not None and slots > most:
        raise ValueError(f"slots={slots} is more than max_slots={most}")
    return [HostEntry(user + name + port, slots, most, first.startswith("^")) for name in names]


def _parse_host(word: str) -> tuple[str, list[str], int | None]:
    """The ``user@``, the names and the number of slots that one word gives."""
    user, at, rest = word.rpartition("@")
    # Only its form tells `fd::2:1`, an address, from `c1:2:ib0`.
    match = HOST.fullmatch(f"{user}{at}[{rest}]" if _is_ipv6(rest) else word)
    if match is None or (match["address"] and not _is_ipv6(match["address"])):
        raise ValueError(f"expected host, host:N, host[01-04] or [IPv6]:N, not {word[:80]!r}")
    names = [match["address"]] if match["address"] else _expand(match["name"])
    return match["user"] or "", names, None if match["slots"] is None else _count(match["slots"])


def _is_ipv6(text: str) -> bool:
    try:
        return bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False


def _expand(pattern: str) -> list[str]:
    """The names in one of Slurm's host lists: ``n[08-10,12]`` is n08, n09, n10 and n12."""
    first, *rest = re.split(RANGES, pattern)
    names = [first]
    for ranges, suffix in zip(rest[::2], rest[1::2], strict=True):
        numbers: list[str] = []
        for each in ranges.split(","):
            low, _, high = each.partition("-")
            span = range(int(low), int(high or low) + 1)
            if not span:
                raise ValueError(f"the range {each} runs backwards")
            if len(names) * (len(numbers) + len(span)) > MOST_RANKS:
                raise ValueError(f"more than {MOST_RANKS} hosts")
            numbers += (str(number).zfill(len(low)) for number in span)
        names = [name + number + suffix for name in names for number in numbers]
    return names


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError(f"expected a number of slots, not {text[:80]!r}")
    return int(text)


def _usable(entries: list[HostEntry], source: str) -> list[HostEntry]:
    """The entries that have slots and are not excluded. ``n2`` and ``n2.example`` are one host."""
    excluded = {_machine(entry.host) for entry in entries if entry.excludes}
    short = set(map(_short, excluded))
    usable = [
        entry
        for entry in entries
        if entry.slots
        and (name := _machine(entry.host)) not in short
        and excluded.isdisjoint((name, _short(name)))
    ]
    if not usable:
        raise ArgumentValueError(f"{source} leaves no slot: each host has 0 or is excluded by ^")
    return usable


def own_names() -> set[str]:
    """The names that stand for this host, which needs no login."""
    return {"localhost", "127.0.0.1", "::1", os.uname().nodename}


def _machine(host: str) -> str:
    name = host.partition(PORT)[0].rpartition("@")[2].lower()
    return os.uname().nodename.lower() if name == "localhost" else name


def _short(name: str) -> str:
    """A name without its domain. An address stays whole."""
    return name if re.fullmatch(r"[\d.]+|.*:.*", name) else name.partition(".")[0]


def login_command(rsh: Sequence[str], host: str) -> list[str]:
    """The remote shell ``rsh`` with the arguments that make it log in to ``host``."""
    name, _, port = host.partition(PORT)
    # ssh uses the first port that it is given, and `rsh` may have one for the other hosts.
    programs = list(map(os.path.basename, rsh))
    at = programs.index("ssh") + 1 if "ssh" in programs else len(rsh)
    return [*rsh[:at], *(["-p", port] if port else []), *rsh[at:], name]


def _with_slots(entries: list[HostEntry], slots: int) -> list[HostEntry]:
    """Each host once, with that many slots."""
    limits = _limits(entries)
    names = dict.fromkeys(entry.host for entry in entries)
    return [
        HostEntry(name, min(slots, limits.get(name, slots)), limits.get(name)) for name in names
    ]


def _limits(entries: list[HostEntry]) -> dict[str, int]:
    limits: dict[str, int] = {}
    for entry in entries:
        if entry.most is not None:
            limits[entry.host] = limits.get(entry.host, 0) + entry.most
    return limits


def _one_at_a_time(entries: list[HostEntry], count: int) -> list[HostEntry]:
    """The slots, as far as ``count`` needs them, with each host's second after all the first."""
    left: Counter[str] = Counter()
    for entry in entries:
        left[entry.host] += entry.slots
    turns: list[HostEntry] = []
    while left and len(turns) < count:
        turns += (HostEntry(host, 1) for host in left)
        left -= Counter(left.keys())
    return turns


def place(entries: list[HostEntry], count: int, *, by_node: bool = False) -> tuple[str, ...]:
    """The host of each rank. The slots are filled in order, and then again from the first."""
    check_size(count)
    limits = _limits(entries)
    if by_node:
        entries = _one_at_a_time(entries, count)
    placed: list[str] = []
    taken: Counter[str] = Counter()
    while len(placed) < count:
        before = len(placed)
        for host, slots, *_ in entries:
            share = min(slots, limits.get(host, count) - taken[host], count - len(placed))
            placed += itertools.repeat(host, share)
            taken[host] += share
        if len(placed) == before:
            raise ArgumentValueError(f"-n {count}: max_slots allows only {before} on these hosts")
    return tuple(placed)


def process_mapping(placed: tuple[str, ...]) -> str:
    """``placed`` as a value of ``PMI_process_mapping``."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(placed))}
    blocks: list[list[int]] = []
    for host, run in itertools.groupby(placed):
        ranks = len(list(run))
        if blocks and blocks[-1][2] == ranks and blocks[-1][0] + blocks[-1][1] == numbers[host]:
            blocks[-1][1] += 1
        else:
            blocks.append([numbers[host], 1, ranks])
    return "(vector" + "".join(f",({first},{count},{each})" for first, count, each in blocks) + ")"


def place_ranks(commands: list[dict[str, Any]], map_by: str = "") -> tuple[str, ...]:
    """Give each command its ``ranks``, and return the host of each rank, or none without hosts.

    A command may have ``ranks``, ``hosts``, ``hostfile`` and ``per_host``. Those that name no
    hosts share the slots of the first command.
    """
    by_node, per_host = False, commands[0].get("per_host")
    if map_by:
        policy = binding.parse_policy(map_by)
        by_node = policy.level == "node" and not policy.ranks
        if policy.ranks:
            objects = binding.Topology(os.sched_getaffinity(0)).objects(policy.level)
            per_host = policy.ranks * len(objects)
    if not any("hosts" in command or "hostfile" in command for command in commands):
        for command in commands:
            command.setdefault("ranks", command.get("per_host", per_host) or 1)
        return ()

    sharing: dict[tuple[str | None, ...], list[dict[str, Any]]] = {}
    for command in commands:
        named = command if "hosts" in command or "hostfile" in command else commands[0]
        sharing.setdefault((named.get("hosts"), named.get("hostfile")), []).append(command)
    for (listed, file), group in sharing.items():
        if listed is not None and file is not None:
            raise ArgumentValueError("give either --hosts or --hostfile, not both")
        if file is not None:
            entries = read_file(file)
        else:
            entries = parse_list("localhost" if listed is None else listed)
        if slots := group[0].get("per_host", per_host):
            entries = _with_slots(entries, slots)
        for command in group:
            command.setdefault(
                "ranks", sum(each.slots for each in entries) if len(group) == 1 else 1
            )
        placed = iter(place(entries, sum(each["ranks"] for each in group), by_node=by_node))
        for command in group:
            command["placed"] = [next(placed) for _ in range(command["ranks"])]
    return tuple(host for command in commands for host in command["placed"])
