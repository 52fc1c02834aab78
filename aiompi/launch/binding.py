"""``--map-by`` and ``--bind-to``: which CPUs of its host each rank may use.

The mapping deals a host's ranks out to the objects of one level, such as sockets. The binding then
gives each rank the next object of its own level, such as a core, that overlaps the mapped one.
Only the CPUs that the launcher may use count.
"""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

SYSFS = "/sys/devices/system/cpu"
LEVELS = {
    "socket": "topology/core_siblings_list",
    "numa": "node[0-9]*/cpulist",
    "l3cache": "cache/index3/shared_cpu_list",
    "core": "topology/thread_siblings_list",
}
"""From the largest to the smallest: the file that is the same for all CPUs of one object."""
NAMES = ("hwthread", "core", "l3cache", "numa", "socket", "node", "none")
SYNONYMS = {"package": "socket", "machine": "node", "slot": "none"}
IGNORED = ("oversubscribe", "overload-allowed", "if-supported")


class Policy(NamedTuple):
    """The value of either flag."""

    level: str
    width: int = 1
    """How many neighbouring objects count as one: MPICH's ``core:2``."""
    cores: int = 0
    """The cores of each rank: Open MPI's ``socket:PE=2``."""
    ranks: int = 0
    """The ranks of each object: Open MPI's ``ppr:2:socket``."""


def parse_policy(text: str) -> Policy:
    """Read the value of either flag. The `ValueError` says what is expected."""
    words = [word for word in re.split("[:,]", text.lower()) if word not in IGNORED]
    number = "([1-9][0-9]{0,5})"
    found = re.fullmatch(
        rf"(?:ppr:{number}:)?(\w+)(?::{number})?(?::pe={number})?", ":".join(words)
    )
    if not words and text:
        return Policy("none")
    if found is None or (level := SYNONYMS.get(found[2], found[2])) not in NAMES:
        raise ValueError(f"{', '.join(NAMES)}, or a form such as core:2, numa:PE=2, ppr:2:socket")
    return Policy(level, int(found[3] or 1), int(found[4] or 0), int(found[1] or 0))


class Topology:
    """How the ``allowed`` CPUs are grouped, as the kernel describes it under ``root``."""

    def __init__(self, allowed: Iterable[int], root: str = SYSFS) -> None:
        self._root = root
        self._allowed = sorted(allowed)

    def objects(self, level: str) -> list[list[int]]:
        """The CPUs of each object of ``level``. Those of one socket or NUMA node are adjacent."""
        if level == "hwthread":
            return [[cpu] for core in self.objects("core") for cpu in core]
        groups = [self._allowed]
        for each in LEVELS if level in LEVELS else ():
            groups = [part for group in groups for part in self._split(group, each)]
            if each == level:
                break
        if level in LEVELS and level != "core":  # a NUMA node may hold several sockets
            return self._split([cpu for group in groups for cpu in group], level)
        return groups

    def _split(self, cpus: list[int], level: str) -> list[list[int]]:
        parts: dict[object, list[int]] = {}
        for cpu in cpus:
            files = glob.glob(os.path.join(glob.escape(self._root), f"cpu{cpu}", LEVELS[level]))
            # A kernel without NUMA has no such file, and a container may hide all of them.
            unknown = cpu if level == "core" else None
            parts.setdefault(Path(files[0]).read_text() if files else unknown, []).append(cpu)
        return list(parts.values())


def bindings(topology: Topology, ranks: int, bind_to: str, map_by: str) -> list[set[int]] | None:
    """The CPUs of each of a host's ``ranks``, or None if they are not to be bound."""
    mapping = parse_policy(map_by or "none")
    on_host = mapping.level not in ("node", "none")
    default = Policy("core") if mapping.cores else mapping if on_host else Policy("none")
    binding = parse_policy(bind_to) if bind_to else default
    if binding.level == "none":
        return None
    width = mapping.cores or binding.width
    targets = topology.objects(binding.level)
    if on_host:
        mapped = topology.objects(mapping.level)
        # An object that is too small for one rank is joined with its neighbours.
        step = max(mapping.width, -(-width * len(targets[0]) // len(mapped[0])) * (width > 1))
        places = [set().union(*mapped[at : at + step]) for at in range(0, len(mapped), step)]
    else:
        places = [set().union(*targets)]
    overlapping = [[cpus for cpus in targets if not place.isdisjoint(cpus)] for place in places]
    taken = [0] * len(places)
    result: list[set[int]] = []
    for rank in range(ranks):
        index = rank // (mapping.ranks or 1) % len(places)
        choices, first = overlapping[index], taken[index]
        result.append(set().union(*(choices[(first + i) % len(choices)] for i in range(width))))
        taken[index] += width
    return result
