"""Short descriptions of many ranks or messages, for errors, logs and reports."""

from collections import Counter
from collections.abc import Iterable

SHOWN = 8
"""The most items that a list in a message or report shows."""


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3``, or ``ranks 0-2, 5``."""
    numbers = sorted(ranks)
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    names = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    count = f" ({len(numbers)} in all)" if len(names) > SHOWN else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(shorten(names, '...'))}{count}"


def summarise(messages: Counter[str], most: int = 20) -> str:
    """Counts of messages, by description."""
    kinds = [f"{count} {kind}" for kind, count in messages.most_common(most)]
    total = messages.total()
    more = ", ..." if len(messages) > most else ""
    return f"{total} message{'' if total == 1 else 's'}: {', '.join(kinds)}{more}"


def shorten(lines: list[str], gap: str) -> list[str]:
    """At most `SHOWN` of ``lines``, with ``gap`` in place of those left out."""
    return lines if len(lines) <= SHOWN else [*lines[: SHOWN - 1], gap, lines[-1]]
