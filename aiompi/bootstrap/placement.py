"""Reads ``PMI_process_mapping``, by which a process manager says which host each rank is on.

``(vector,(0,2,4),(2,1,2))`` puts four ranks on each of hosts 0 and 1, then two on host 2. MPICH
also writes bare host numbers, and repeats as ``[...]x3``. A pattern that is too short starts over.
"""

import re

KEY = "PMI_process_mapping"
TOKEN = re.compile(r",?(?:\((\d+),(\d+),(\d+)\)|(\d+)|(\[)|(\]))(?:x(\d+))?")


def parse_mapping(text: str, size: int) -> list[int] | None:
    """The host of each of ``size`` ranks, or None if ``text`` does not say."""
    whole = re.fullmatch(r"\(vector(,.*)\)", text.replace(" ", ""))
    if whole is None:
        return None
    body, position = whole[1], 0
    groups: list[list[int]] = [[]]
    while token := TOKEN.match(body, position):
        position = token.end()
        first, count, each, bare, opening, closing, repeats = token.groups()
        if opening:
            groups.append([])
            continue
        if closing:
            if len(groups) == 1:
                return None
            hosts = groups.pop()
        elif bare:
            hosts = [int(bare)]
        else:
            ranks = min(size, int(count) * int(each))
            hosts = [int(first) + rank // int(each) for rank in range(ranks)]
        groups[-1] += hosts * min(int(repeats or 1), size // max(len(hosts), 1) + 1)
    if position < len(body) or len(groups) > 1 or not groups[0]:
        return None
    return [groups[0][rank % len(groups[0])] for rank in range(size)]
