"""One agreement among the ranks of a context. It completes whichever ranks die while it runs.

The leader is the lowest rank that is not gone. The others send it their votes (JOIN). It merges
them into a result and sends that to all (PROPOSE). Once every living rank has answered (ACCEPT), it
sends COMMIT. A new leader that has already accepted a result proposes the same one again.

So when any rank returns, every living rank has the result, and no other result can be proposed.
COMMIT therefore carries nothing. A rank needs no record of past rounds to answer late messages: a
result exists only once all ranks have begun, so a result for an unknown round is for a finished
one.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aiompi.core.context import Context
from aiompi.core.peer import Peer
from aiompi.recovery import control_messages

Key = tuple[int, str, int]
"""The context id, the tag, and the number of the call within that tag."""
Ranks = tuple[int, ...]


class Vote(NamedTuple):
    """One rank's input. An ``objection`` that is not empty fails the call on every rank."""

    kind: str
    flag: int
    dead: Ranks
    acknowledged: Ranks
    objection: str
    epoch: int
    tags: tuple[str, ...]
    """``epoch`` and ``tags`` are for `Numbering`. The result has the highest epoch and all tags."""


class AgreementResult(NamedTuple):
    """What every rank gets. ``flags`` has the AND over the group of rank 0, then over the other."""

    flags: tuple[int, ...]
    dead: Ranks
    left: Ranks
    unacknowledged: Ranks
    objection: str
    epoch: int
    tags: tuple[str, ...]


def ranks_in(value: Any, size: int) -> bool:
    """Whether ``value`` is a tuple of ranks."""
    return type(value) is tuple and all(type(rank) is int and 0 <= rank < size for rank in value)


def are_tags(value: Any) -> bool:
    """Whether ``value`` is a tuple of strs."""
    return type(value) is tuple and all(type(tag) is str for tag in value)


def read_vote(items: Any, size: int) -> Vote:
    """The vote in a control message. Raises `ValueError` if it is malformed."""
    match items:
        case (str(), int(), dead, known, str(), int(), tags):
            if ranks_in(dead, size) and ranks_in(known, size) and are_tags(tags):
                return Vote(*items)
    raise ValueError("it is not a vote")


def read_result(items: Any, size: int) -> AgreementResult:
    """The result in a control message. Raises `ValueError` if it is malformed."""
    match items:
        case ((int(), int()), *lists, str(), int(), tags) if len(lists) == 3 and are_tags(tags):
            if all(ranks_in(each, size) for each in lists):
                return AgreementResult(*items)
    raise ValueError("it is not an agreement result")


class AgreementRound:
    """This rank's part. ``on_end`` gets the result, or None if the others took it for dead."""

    def __init__(
        self,
        context: Context,
        key: Key,
        vote: Vote,
        on_end: Callable[[AgreementResult | None], None],
    ) -> None:
        self.context = context
        self.key = key
        self.on_end = on_end
        self.votes = {context.rank: vote}
        self.result: AgreementResult | None = None
        self.leader = -1
        self.awaited: set[int] = set()
        """As leader: the ranks that have yet to vote or, once there is a result, to accept."""
        self.finished = False
        members = context.rank_map.members
        self.rank_of: Callable[[int], int] = members.index
        if not isinstance(members, range):
            self.rank_of = {process: rank for rank, process in enumerate(members)}.__getitem__

    def waits_for(self) -> list[int]:
        """The ranks that this rank is waiting for."""
        return sorted(self.awaited) if self.leader == self.context.rank else [self.leader]

    def _is_gone(self, rank: int) -> bool:
        return rank != self.context.rank and self.context.rank_map.peer(rank).gone_error is not None

    def _others(self) -> list[int]:
        context = self.context
        return [r for r in range(context.size) if r != context.rank and not self._is_gone(r)]

    def _send(self, ranks: Iterable[int], kind: int, *items: Any) -> None:
        control_messages.post(
            [self.context.rank_map.peer(rank) for rank in ranks], kind, *self.key, *items
        )

    def advance(self) -> None:
        """Begin, or go on without the ranks that are gone."""
        if self.finished:
            return
        leader = max(self.leader, 0)
        while self._is_gone(leader):
            leader += 1
        if leader == self.leader:
            self.awaited = {rank for rank in self.awaited if not self._is_gone(rank)}
        elif leader != self.context.rank:
            self.leader = leader
            self._send(
                [leader], control_messages.JOIN, self.votes[self.context.rank], bool(self.result)
            )
        elif self.result is None:
            self.leader = leader
            self.awaited = set(self._others()) - self.votes.keys()
        else:
            self.leader = leader
            self._propose()
        self._lead()

    def _lead(self) -> None:
        if self.leader != self.context.rank or self.awaited or self.finished:
            return
        if self.result is None:
            self.result = self._merge()
            self._propose()
            self._lead()
        else:
            self._commit()

    def _propose(self) -> None:
        others = self._others()
        self.awaited = set(others)
        self._send(others, control_messages.PROPOSE, self.result)

    def _merge(self) -> AgreementResult:
        context, votes = self.context, self.votes
        gone = {rank for rank in range(context.size) if self._is_gone(rank)}
        dead = set(context.rank_map.dead_ranks()).union(*(vote.dead for vote in votes.values()))
        second = context.other_group if 0 in context.own_group else context.own_group
        flags, unacknowledged = [-1, -1], set()
        for rank, vote in votes.items():
            side = context.own_group != context.other_group and rank in second
            flags[side] &= vote.flag
            if rank not in dead:
                # In an intercommunicator a rank can acknowledge only the other group's deaths.
                unacknowledged |= {
                    each
                    for each in dead.difference(vote.acknowledged)
                    if context.own_group == context.other_group or (each in second) != side
                }
        lists = (tuple(sorted(each)) for each in (dead, gone - dead, unacknowledged))
        return AgreementResult(
            *(tuple(flags), next(lists), next(lists), next(lists), self._objection()),
            epoch=max(vote.epoch for vote in votes.values()),
            tags=tuple(sorted({tag for vote in votes.values() for tag in vote.tags})),
        )

    def _objection(self) -> str:
        own_vote = self.votes[self.context.rank]
        for rank, vote in sorted(self.votes.items()):
            if vote.objection:
                return vote.objection
            if vote.kind != own_vote.kind:
                return (
                    f"rank {self.context.rank} called {own_vote.kind}, but rank {rank} {vote.kind}"
                )
        return ""

    def _commit(self) -> None:
        self.finished = True
        rank = self.context.rank
        # The ranks that sent us their votes wait for us, even if we don't know yet that we lead.
        followers = self._others() if self.leader == rank else self.votes.keys() - {rank}
        self._send(sorted(followers), control_messages.COMMIT)
        self.on_end(self.result)

    def on_message(self, peer: Peer, kind: int, items: tuple[Any, ...]) -> None:
        """Handle a message. Raises `ValueError` or `LookupError` if it is malformed."""
        rank, size = self.rank_of(peer.process), self.context.size
        if kind == control_messages.COMMIT:
            self._commit()
        elif kind == control_messages.JOIN:
            self.votes[rank] = read_vote(items[0], size)
            if self.result is None:
                self.awaited.discard(rank)
        elif kind == control_messages.ACCEPT:
            self.awaited.discard(rank)
        elif self.leader <= rank < self.context.rank:  # ignore a leader that was replaced
            self.leader, self.result = rank, read_result(items[0], size)
            self._send([rank], control_messages.ACCEPT)
        self._lead()
