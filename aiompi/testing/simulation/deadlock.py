"""The stall report of a simulation, which also knows what each rank's tasks are doing."""

import sys
from collections.abc import Mapping, Sequence
from types import FrameType

from aiompi.core.call_site import format_site
from aiompi.diagnostics.callers import MACHINERY
from aiompi.diagnostics.rank_report import idle_waits, state_of, task_waits
from aiompi.diagnostics.stall_report import RankReport, WaitReport, explain
from aiompi.testing.simulation.member import Member


def describe_waits(
    members: Sequence[Member], present: Mapping[int, Member], blocked: Mapping[int, str]
) -> list[str]:
    """The lines of a report. ``blocked`` has the line of each rank that would not yield."""
    states = {
        member.number: _state(member, blocked.get(member.number))
        if member.number in present
        else RankReport(status="killed" if member.halted else "already left")
        for member in members
    }
    return explain(states)


def _state(member: Member, blocked_at: str | None) -> RankReport:
    state, lane = state_of(member), member.lane
    if blocked_at is not None:
        doing = _just(f"blocks its event loop at {blocked_at}")
    elif lane.gate is not None:
        frame = sys._current_frames().get(member.engine.thread)
        doing = _just(f"polls in a loop at {running_site(frame)}")
    elif not lane.tasks:
        doing = _just("has not started")
    else:
        verb = "keeps yielding" if lane.ready else "waits outside aiompi"
        doing = task_waits(verb, lane.tasks) if lane.ready else idle_waits(state, lane.tasks)
        doing = doing or ([] if state.waits else _just(verb))
    return state._replace(waits=[*doing, *state.waits])


def _just(text: str) -> list[WaitReport]:
    return [WaitReport(text, text)]


def running_site(frame: FrameType | None) -> str:
    """The innermost line of the user's in a thread's stack."""
    while frame is not None and frame.f_code.co_filename.startswith(MACHINERY):
        frame = frame.f_back
    return format_site(None if frame is None else (frame.f_code, frame.f_lasti))
