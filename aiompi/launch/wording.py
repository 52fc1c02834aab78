"""Phrases that the launcher's reports share."""

import signal
from collections.abc import Iterable


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3``, or ``ranks 0, 2-5``."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}"


def name_exit(returncode: int) -> str:
    """``exited with status 3``, or ``was killed by SIGSEGV``."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"
