"""`Recovery`: one rank's revocations and agreements, and the control messages for them."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from aiompi.core.business_card import MALFORMED
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.context import Context
from aiompi.core.context_table import RankExtension
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.core.scopes import current_scope
from aiompi.errors import ErrorClass, MPIError
from aiompi.recovery import control_messages
from aiompi.recovery.agreement import AgreementResult, AgreementRound, Key, Vote
from aiompi.recovery.numbering import CALLS_PER_EPOCH, OWN_TAG, Numbering
from aiompi.recovery.revoke import Revocation, revoke_here

if TYPE_CHECKING:
    from aiompi.recovery.closing import Closings

REMEMBERED_CANCELLATIONS = 1024
REFUSED: Any = None
"""Stands for the tag of a call that was refused because its tag is invalid."""


class AgreementWait(Operation):
    """The wait for an `AgreementRound`. If it is cancelled, the round goes on for the others."""

    round: AgreementRound

    def __init__(self, context: Context, name: str, tag: int | str) -> None:
        super().__init__(context.engine, name, context.rank, -1, 0)
        self.user_tag = tag
        self.outcome: Any = None

    def arguments(self) -> str:
        return f"tag={self.user_tag!r}, call {self.round.key[2] % CALLS_PER_EPOCH + 1}"

    def describe_wait(self) -> str:
        return f"{self.describe()}, waiting for rank {', '.join(map(str, self.round.waits_for()))}"

    def withdraw(self) -> None:
        """MPI lets no collective be cancelled."""

    def must_be_observed(self) -> bool:
        return True

    def value(self) -> Any:
        return self.outcome


Conclusion = Callable[[AgreementWait, AgreementResult], Any]
"""Gives the call's result or raises its `MPIError`. It is called even after a cancellation."""


class Recovery(RankExtension):
    """Created by the first call or control message that needs it."""

    def __init__(self, owner: Rank) -> None:
        self.owner = owner
        self.reader = control_messages.ControlMessageReader()
        self.rounds: dict[Key, AgreementRound] = {}
        self.early_votes: dict[Key, list[tuple[Peer, tuple[Any, ...]]]] = {}
        """The votes that arrived before this rank made its call."""
        self.revocations: dict[int, Revocation] = {}
        self.early_revocations: set[int] = set()
        """The ids of contexts that were revoked before this rank created them."""
        self.cancelled: deque[int] = deque(maxlen=REMEMBERED_CANCELLATIONS)
        """The origins of the latest constructors that another rank has cancelled."""
        self.tag_tables: dict[Any, None] = {}
        """The tag tables that wait for a control message about retiring collective tags."""
        self.numberings: WeakKeyDictionary[Context, Numbering] = WeakKeyDictionary()
        self._advance_due = False

    @classmethod
    def of(cls, owner: Rank) -> "Recovery":
        """The instance of ``owner``, created on first use."""
        found = owner.extension(cls)
        if found is None:
            found = owner.extensions[cls] = cls(owner)
        return found

    def _numbering(self, context: Context) -> Numbering:
        if context not in self.numberings:
            self.numberings[context] = Numbering()
        return self.numberings[context]

    def decide(
        self,
        context: Context,
        name: str,
        tag: int | str,
        conclude: Conclusion,
        flag: int = -1,
        objection: str = "",
    ) -> AgreementWait:
        """Take part in the next agreement of ``tag``. ``conclude`` makes the outcome."""
        if (scope := current_scope.get()) is not None:
            scope.count_call(context, name, tag, True)
        whole = context.both or context
        numbering = self._numbering(context)
        start = whole.other_group.start
        known = [start + rank for rank in context.targets.dead_ranks()[: context.acknowledged]]
        kind = name.removeprefix("I").capitalize()
        if numbering.refusals:
            kind += f" (with {numbering.refusals} refused for a bad tag before it)"
        dead = tuple(whole.rank_map.dead_ranks())
        vote = Vote(kind, flag, dead, tuple(known), objection, numbering.wanted_epoch(), ())
        wait = AgreementWait(context, name, tag)
        on_end = partial(self._on_end, context, wait, conclude)
        wait.round = AgreementRound(whole, (context.id, ascii(tag), 0), vote, on_end)
        self.owner.waits[wait] = None
        self._number(numbering, wait.round)
        for each in {context, whole}:
            if each.on_wait is not None:
                each.on_wait(ANY_SOURCE)  # no launcher reports a death in another job
        return wait

    def _number(self, numbering: Numbering, round_: AgreementRound) -> None:
        if numbering.waiting is None:
            identifier, tag, _ = round_.key
            round_.key = identifier, tag, numbering.take(tag)
            self._begin(round_)
        else:
            numbering.waiting.append(partial(self._number, numbering, round_))

    def _begin(self, round_: AgreementRound) -> None:
        self.rounds[round_.key] = round_
        for peer, items in self.early_votes.pop(round_.key, ()):
            self._check_format(peer, partial(round_.on_message, peer, control_messages.JOIN, items))
        round_.advance()

    def _retire_if_due(self, context: Context) -> None:
        numbering = self._numbering(context)
        if numbering.waiting is None and numbering.epoch < numbering.agreed_epoch:
            numbering.waiting = []
            running = {tag for identifier, tag, _ in self.rounds if identifier == context.id}
            vote = Vote(OWN_TAG, 0, (), (), "", 0, tuple(running))
            key = context.id, OWN_TAG, numbering.epoch
            on_end = partial(self._on_retired, context, key)
            self._begin(AgreementRound(context.both or context, key, vote, on_end))

    def _on_retired(self, context: Context, key: Key, result: AgreementResult | None) -> None:
        del self.rounds[key]
        numbering = self._numbering(context)
        numbering.retire_all_but(numbering.following if result is None else result.tags)
        waiting, numbering.waiting = numbering.waiting or [], None
        self._retire_if_due(context)
        for begin in waiting:
            begin()

    def count_refusal(self, context: Context, name: str) -> None:
        """Count a call with a bad tag. Agreements fail while the ranks' counts of these differ."""
        if (scope := current_scope.get()) is not None:
            scope.count_call(context, name, REFUSED, True)
        self._numbering(context).refusals += 1

    def _on_end(
        self,
        context: Context,
        wait: AgreementWait,
        conclude: Conclusion,
        result: AgreementResult | None,
    ) -> None:
        whole = wait.round.context
        del self.rounds[wait.round.key], self.owner.waits[wait]
        if result is not None:
            numbering = self._numbering(context)
            numbering.agreed_epoch = max(numbering.agreed_epoch, result.epoch)
            self._retire_if_due(context)
        failure = None
        try:
            if result is None or whole.rank in result.dead + result.left:
                raise MPIError(
                    f"{wait.describe()}: the others lost their connection to this rank, and "
                    "went on without it",
                    ErrorClass.PROC_ABORTED,
                )
            for rank in result.dead:
                self.owner.failures.add(whole.rank_map.members[rank])
            wait.outcome = conclude(wait, result)
        except MPIError as error:
            failure = error
        if not wait.done:
            wait.finish(failure)

    def revoke(self, context: Context) -> None:
        """Revoke ``context`` on every rank."""
        if not context.revoked:
            self._revocation_of(context).notify_connected()

    def _revocation_of(self, context: Context) -> Revocation:
        revocation = self.revocations.get(context.id)
        if revocation is None:
            revocation = self.revocations[context.id] = Revocation(context)
            revocation.spread()
            revoke_here(context)
        return revocation

    def on_create(self, context: Context) -> None:
        """Revoke a new context if its revocation has already arrived."""
        if context.id in self.early_revocations or context.id in self.cancelled:
            self.early_revocations.discard(context.id)
            self.owner.engine.call_later(0, lambda: None if context.freed else self.revoke(context))

    def revoke_if_cancelled(self, context: Context) -> None:
        """Revoke ``context`` if some rank has cancelled the call that made it."""
        if context.origin in self.cancelled:
            self.revoke(context)

    def _on_cancelled(self, origin: int) -> None:
        if origin not in self.cancelled:
            self.cancelled.append(origin)
            for context in list(self.owner.contexts.values()):
                if origin in (context.origin, context.id) and not context.freed:
                    self.revoke(context)

    def on_free(self, context: Context) -> None:
        if revocation := self.revocations.pop(context.id, None):
            revocation.hand_over()

    def before_leave(self) -> None:
        while self.revocations:
            self.revocations.popitem()[1].hand_over()

    def on_peer_gone(self) -> None:
        """Go on without it, but in a later poll: this may be called from a round's own send."""
        if not self._advance_due and (self.rounds or self.revocations or self.tag_tables):
            self._advance_due = True
            self.owner.engine.call_later(0, self._advance_all)

    def _advance_all(self) -> None:
        self._advance_due = False
        if not self.owner.peer_table.leaving:
            for each in list(self.rounds.values()):
                each.advance()
            for revocation in list(self.revocations.values()):
                revocation.spread()
            for table in list(self.tag_tables):
                table.advance()

    def on_part(self, peer: Peer, part: bytes, more: bool) -> None:
        """Handle one part of a control message."""
        self._check_format(peer, lambda: self._on_message(peer, self.reader.feed(peer, part, more)))

    def _check_format(self, peer: Peer, read: Callable[[], None]) -> None:
        try:
            read()
        except MALFORMED as error:
            peer.violation(f"a malformed control message ({error!r})")

    def _on_message(self, peer: Peer, message: Any) -> None:
        match message:
            case None:
                pass
            case (control_messages.REVOKE, int(identifier)):
                self._on_revoke(peer, identifier)
            case (control_messages.CANCELLED, int(origin)):
                self._on_cancelled(origin)
            case (control_messages.WAITING, int(identifier)):
                self._closings().on_waiting(peer, identifier)
            case (control_messages.CLOSING, int(identifier), int(state)):
                self._closings().on_closing(peer, identifier, state)
            case (control_messages.PASS, int(identifier)):
                if revocation := self.revocations.get(identifier):
                    revocation.passed.add(peer)
                    revocation.spread()
            case (int(kind), int(identifier), str(tag), int(number), *items) if (
                control_messages.JOIN <= kind <= control_messages.COMMIT
            ):
                self._on_round_message(peer, kind, (identifier, tag, number), tuple(items))
            case (int(kind), int(identifier), bytes(entries)) if (
                control_messages.ASK <= kind <= control_messages.RETIRE
            ):
                self._on_tag_message(peer, kind, identifier, entries)
            case _:
                raise ValueError("it is of no known kind")

    def _closings(self) -> "Closings":
        from aiompi.recovery.closing import Closings  # only ranks that use ports need it

        return Closings.of(self.owner)

    def _on_tag_message(self, peer: Peer, kind: int, identifier: int, entries: bytes) -> None:
        context = self.owner.contexts.get(identifier)
        call_table: Any = context and context.collectives  # collectives are a layer above this one
        if call_table is not None:
            call_table.tag_table().on_control_message(peer, kind, entries)
        elif kind == control_messages.ASK:
            control_messages.post([peer], control_messages.DECLINE, identifier, b"")

    def _on_revoke(self, peer: Peer, identifier: int) -> None:
        context = self.owner.contexts.get(identifier)
        if context is not None and not context.freed:
            revocation = self._revocation_of(context)
            revocation.acknowledged.add(peer)
            revocation.notify(peer)
            return
        control_messages.post([peer], control_messages.PASS, identifier)
        if context is not None:
            revoke_here(context)  # it still has operations
        elif not self.owner.peer_table.queue_table.is_closed(identifier):
            self.early_revocations.add(identifier)

    def _on_round_message(self, peer: Peer, kind: int, key: Key, items: tuple[Any, ...]) -> None:
        if key in self.rounds:
            self.rounds[key].on_message(peer, kind, items)
        elif kind == control_messages.JOIN and not items[1]:
            self.early_votes.setdefault(key, []).append((peer, items))
        elif kind in (control_messages.JOIN, control_messages.PROPOSE):
            control_messages.post([peer], control_messages.COMMIT, *key)
