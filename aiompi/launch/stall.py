"""The report of what each rank is waiting for.

A rank in a session is asked, and answers from its event loop. One that can't answer, because it
blocks its loop or is in no session, is signalled, and its fault handler writes its Python stack
with no help from the interpreter. The job goes on meanwhile.
"""

import re
import time
from collections.abc import Callable

from aiompi.bootstrap.launcher import encode_control
from aiompi.diagnostics.stall_report import RankReport, explain, name_ranks
from aiompi.launch.linux import STACK_SIGNAL
from aiompi.launch.ranks import Rank, Ranks
from aiompi.launch.reactor import Reactor
from aiompi.launch.wording import name_exit

HEARING_TIME = 0.5
ANSWER_TIME = 10.0
"""For a rank that has heard. Its first answer needs imports, which a busy file system holds up."""
LOOK_INTERVAL = 0.02
# A stack has no end mark, so it is given this long to arrive.
STACK_TIME = 0.3
THREAD_ADDRESS = re.compile(r"(?<=hread) 0x[0-9a-f]+")
"""It would tell apart ranks that are in the same place."""


def report_stall(reactor: Reactor, ranks: Ranks, on_report: Callable[[str], None]) -> None:
    """Question the ranks, and call ``on_report`` with the text, mostly within a second."""
    asked = time.monotonic()

    def is_awaited(rank: Rank) -> bool:
        patience = ANSWER_TIME if rank.heard else HEARING_TIME
        return rank.inside and rank.waits is None and time.monotonic() < asked + patience

    def await_answers() -> None:
        if any(map(is_awaited, ranks)):
            reactor.call_later(LOOK_INTERVAL, await_answers)
            return
        silent = [
            rank
            for rank in ranks
            if rank.running and rank.waits is None and rank.number not in ranks.pmi.waiting
        ]
        for rank in silent:
            rank.process.signal(STACK_SIGNAL)
        reactor.call_later(STACK_TIME if silent else 0, compose)

    def compose() -> None:
        late = name_ranks(rank.number for rank in ranks if rank.number not in ranks.pmi.waiting)
        on_report("\n".join(explain({rank.number: _state(rank, ranks, late) for rank in ranks})))

    for rank in ranks:
        rank.heard, rank.waits = False, None
        if rank.inside:
            rank.control.send(encode_control("describe"))
    reactor.call_later(0, await_answers)


def _state(rank: Rank, ranks: Ranks, late: str) -> RankReport:
    if rank.process.returncode is not None:
        return RankReport(status=name_exit(rank.process.returncode))
    if rank.number in ranks.pmi.waiting:
        return RankReport(status=f"waiting for {late} to join")
    # Read in any case, or a rank that answered late would show this stack the next time.
    stacks = THREAD_ADDRESS.sub("", rank.process.read_stacks())
    if rank.waits is not None:
        return RankReport.decode(rank.waits)
    outside = "has left the job" if ranks.session else "has not joined the job"
    status = "blocking its event loop" if rank.inside else outside
    return RankReport(status=status, details=[line for line in stacks.splitlines() if _tells(line)])


def _tells(line: str) -> bool:
    return bool(line) and "<frozen importlib" not in line
