"""The report of what each rank is waiting for.

A rank in a session is asked, and answers from its event loop. One that can't answer, because it
blocks its loop or is in no session, is signalled, and its fault handler writes its Python stack
with no help from the interpreter. The job goes on meanwhile.
"""

from collections.abc import Callable

from aiompi.bootstrap.wire import encode_control
from aiompi.launch.linux import STACK_SIGNAL
from aiompi.launch.ranks import Rank, Ranks
from aiompi.launch.reactor import Reactor
from aiompi.launch.wording import name_exit, name_ranks

ANSWER_TIME = 0.5
# A stack has no end mark, so it is given this long to arrive.
STACK_TIME = 0.3


def report_stall(reactor: Reactor, ranks: Ranks, on_report: Callable[[str], None]) -> None:
    """Question the ranks, and call ``on_report`` with the text within a second."""

    def ask_for_stacks() -> None:
        silent = [
            rank
            for rank in ranks
            if rank.running and rank.waits is None and rank.number not in ranks.pmi.waiting
        ]
        for rank in silent:
            rank.process.signal(STACK_SIGNAL)
        reactor.call_later(STACK_TIME if silent else 0, compose)

    def compose() -> None:
        groups: dict[str, list[int]] = {}
        for rank in ranks:
            groups.setdefault(_state(rank, ranks), []).append(rank.number)
        on_report("\n".join(f"{name_ranks(group)}: {state}" for state, group in groups.items()))

    for rank in ranks:
        rank.waits = None
        if rank.inside:
            rank.control.send(encode_control("describe"))
    reactor.call_later(ANSWER_TIME if any(rank.inside for rank in ranks) else 0, ask_for_stacks)


def _state(rank: Rank, ranks: Ranks) -> str:
    if rank.process.returncode is not None:
        return name_exit(rank.process.returncode)
    if rank.number in ranks.pmi.waiting:
        missing = (peer.number for peer in ranks if peer.number not in ranks.pmi.waiting)
        return f"waiting for {name_ranks(missing)} to join"
    if rank.waits is None:
        outside = "has left the job" if ranks.session else "has not joined the job"
        state = "blocking its event loop" if rank.inside else outside
        details = rank.process.read_stacks()
    else:
        state = "waiting for" if rank.waits else "no operation is pending"
        details = "\n".join(rank.waits)
    return "\n    ".join([state, *filter(None, details.splitlines())])
