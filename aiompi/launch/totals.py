"""The table of ``--stats``: each counter, summed over the ranks. No I/O."""

from aiompi.counters import NAMES
from aiompi.diagnostics.stall_report import name_ranks


class Totals:
    """A column for each transport and kind of traffic."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._heard: set[int] = set()
        self._columns: dict[str, dict[str, int]] = {}

    def add(self, rank: int, counts: dict[str, int]) -> None:
        """Take the counters of one of a rank's sessions."""
        self._heard.add(rank)
        for key, count in counts.items():
            title, _, name = key.rpartition(".")
            column = self._columns.setdefault(title, {})
            if count >= 0:
                column[name] = column.get(name, 0) + count

    def table(self) -> str:
        """The columns that are not all zero. A dash is a counter that the transport can't have."""
        if not self._heard:
            return "aiompi: no counters: no rank joined the job and lived to leave it"
        headline = f"aiompi: counters of {name_ranks(self._heard)}"
        if unheard := set(range(self._size)) - self._heard:
            headline += f"; none came from {name_ranks(unheard)}"
        columns = [
            [title, *(f"{column[name]:,}" if name in column else "-" for name in NAMES)]
            for title, column in sorted(self._columns.items())
            if any(column.values())
        ]
        if not columns:
            return f"{headline}: all zero"
        rows = [name.ljust(max(map(len, NAMES))) for name in ("", *NAMES)]
        for cells in columns:
            width = max(map(len, cells)) + 2
            rows = [row + cell.rjust(width) for row, cell in zip(rows, cells, strict=True)]
        return "\n".join([headline, *rows])
