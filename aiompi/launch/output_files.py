"""Writes the ranks' output to files, on the launcher's host."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from aiompi.errors import ArgumentValueError

LONGEST_LINE = 1 << 20
"""A longer line may be cut by another rank's output."""


class OutputFile:
    """Where one stream of one rank goes. It holds no descriptor, as there may be thousands."""

    def __init__(self, path: str, *, shared: bool, copy: bool, tag: bytes) -> None:
        self.copy = copy
        """Whether the launcher also shows the output."""
        self._path, self._shared, self._tag = path, shared, tag
        self._held = b""

    def write(self, data: bytes, on_error: Callable[[OSError], None]) -> None:
        """Append ``data``, or at the stream's end no bytes. A shared file gets whole lines."""
        if not self._path:
            return
        if self._shared:
            self._held += data
            whole = not data or len(self._held) >= LONGEST_LINE
            length = len(self._held) if whole else self._held.rfind(b"\n") + 1
            lines, self._held = self._held[:length], self._held[length:]
            data = b"".join(self._tag + line for line in re.findall(b".*\n|.+", lines))
        try:
            if data:
                with open(self._path, "ab") as file:
                    file.write(data)
        except OSError as error:
            self._path = ""
            on_error(error)


def create_files(
    patterns: Mapping[str, str], hosts: Sequence[str], tag: Callable[[int], bytes], *, copy: bool
) -> dict[tuple[int, str], OutputFile]:
    """Create the files empty, and return them by rank and stream. ``hosts`` has each rank's.

    Raises:
        ArgumentValueError: One can't be written.
    """
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    now, paths = int(time.time()), {}
    for rank, host in enumerate(hosts):
        values = {"%r": rank, "%h": host, "%p": numbers[host], "%g": 0, "%t": now, "%%": "%"}
        for stream, pattern in patterns.items():
            if pattern:
                parts = (str(values.get(part, part)) for part in re.split("(%.)", pattern))
                paths[rank, stream] = os.path.abspath("".join(parts))
    writers = Counter(paths.values())
    for path in writers:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "wb").close()
        except OSError as error:
            raise ArgumentValueError(f"can't write output to {path}: {error.strerror}") from None
    return {
        (rank, stream): OutputFile(path, shared=writers[path] > 1, copy=copy, tag=tag(rank))
        for (rank, stream), path in paths.items()
    }


def parse_directives(text: str) -> dict[str, object]:
    """The fields of the launcher's options that Open MPI's ``--output`` sets."""
    fields: dict[str, object] = {}
    job = f"aiompirun-{os.uname().nodename}-{os.getpid()}@1"
    for directive in text.split(","):
        key, _, value = directive.partition("=")
        path, _, qualifier = value.replace("%", "%%").partition(":")
        if directive.lower() == "tag":
            fields["tag_output"] = True
            continue
        if not path or qualifier.lower() not in ("", "copy", "nocopy"):
            key = ""
        if key.lower() in ("dir", "directory"):
            start, out, err = f"{path}/{job}/rank.%r/", "stdout", "stderr"
        elif key.lower() in ("file", "filename"):
            start, out, err = f"{path}.{job}.%r.", "out", "err"
        else:
            raise ValueError("tag, dir=DIR or file=NAME; the last two may end in :copy")
        fields.update(outfile=start + out, errfile=start + err)
        fields.update(copy_output=qualifier.lower() == "copy")
    return fields
