"""`RemoteProcesses`: the processes of other jobs that a rank has been introduced to.

A guest is known by its `Credentials`, and kept for as long as a communicator has it as a member.
Two processes of different jobs prove a secret made of both of their keys. A key is a one-way
function of its job's secret, so knowing it does not let anyone pose as a rank of that job to
another one.

No launcher tells of a guest's end. So waiting for a guest opens a vc to it, as sending does, and a
rank that leaves first calls every guest to say farewell: one that can't be reached has died.
"""

import hmac
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import msgpack

from aiompi.core.constants import ANY_SOURCE
from aiompi.core.context import Context, RankMap
from aiompi.errors import MPIError
from aiompi.serialization.codec import Codec
from aiompi.transports.table import PeerId

if TYPE_CHECKING:
    from aiompi.core.rank import Rank


class Credentials(NamedTuple):
    """All that it takes to reach a process from another job. Equal places are one host."""

    job: int
    rank: int
    card: bytes
    key: bytes
    place: str

    @property
    def process(self) -> int:
        """Its process id."""
        return self.job << 32 | self.rank


class JobResource(Protocol):
    """Something that ends with the rank's stay in its job: a port, a name, a spawned job."""

    def holds_up_leave(self) -> bool:
        """Whether a rank that leaves in good order must go on waiting."""

    def close(self) -> None:
        """End it at once."""

    def disown(self) -> None:
        """In a forked child: close our copies of its descriptors, and disturb nothing."""


class RemoteProcesses:
    """One rank's dealings with other jobs. A rank that has none has no instance."""

    def __init__(self, owner: "Rank") -> None:
        self.owner = owner
        self.passes: dict[int, Credentials] = {}
        self.mates_places: dict[int, str] = {}
        self.without_pickle: set[int] = set()
        self.users: dict[Context, frozenset[int]] = {}
        """The guests of each context that has some."""
        self.expected: Counter[int] = Counter()
        """The guests of communicators that are being made."""
        self.parting: set[int] = set()
        """The guests whose vcs a ``Disconnect`` may be about to end."""
        self.closing: set[int] = set()
        """The ids of the contexts whose hopeless receives a ``Disconnect`` is about to fail."""
        self.ties: dict[object, JobResource] = {}
        """Ports and names by what they are called. A spawned job is its own key."""
        self.parent: Context | None = None

    def is_foreign(self, process: int) -> bool:
        """Whether ``process`` belongs to another job."""
        return process >> 32 != self.owner.identity.job

    def _key_of(self, rank: int) -> bytes:
        return hmac.digest(self.owner.secret(), b"key for guests %d" % rank, "sha256")

    def pass_of(self, process: int) -> Credentials:
        """The pass of a guest, or of any rank of this job."""
        if self.is_foreign(process):
            return self.passes[process]
        owner = self.owner
        job, rank = divmod(process, 1 << 32)
        card = owner.card() if process == owner.process else owner.fetch_card(rank)
        shared_memory = msgpack.unpackb(card)[2].get("shm")
        place = shared_memory["place"] if shared_memory else f"{job}/{owner.host_of(process)}"
        return Credentials(job, rank, card, self._key_of(rank), place)

    def card_of(self, peer: PeerId) -> bytes:
        """A guest's card, or `MPIError`."""
        found = self.passes.get(peer.job << 32 | peer.rank)
        if found is None:
            raise MPIError(f"rank {peer.rank} of another job has been disconnected")
        return found.card

    def secret_with(self, peer: PeerId) -> bytes | None:
        """What this rank and ``peer`` prove to each other, or None if it is no guest."""
        found = self.passes.get(peer.job << 32 | peer.rank)
        if found is None:
            return None
        first, second = sorted([found.key, self._key_of(self.owner.identity.rank)])
        return hmac.digest(first, second, "sha256")

    def admit(self, passes: Iterable[list[Any]], without_pickle: Iterable[int]) -> None:
        """Take the fields of the passes of all members of a communicator that is being made."""
        self.sweep()
        for each in map(Credentials._make, passes):
            process = each.process
            if not self.is_foreign(process):
                self.mates_places[process] = each.place
                continue
            # It has ended its vc since, or has left its job and joined it again.
            if process in self.passes and (
                self.passes[process] != each or self._has_ended(process)
            ):
                self.forget(process)
            self.passes[process] = each
        self.without_pickle.update(filter(self.is_foreign, without_pickle))

    def _has_ended(self, process: int) -> bool:
        peer = self.owner.peers.get(process)
        return peer is not None and (peer.ended or peer.gone_error is not None)

    def hold(self, context: Context) -> None:
        """Set up a new context for the guests among its members, and keep those."""
        whole = context.both or context
        guests = frozenset(filter(self.is_foreign, whole.rank_map.members))
        if not guests:
            return
        self.users[context] = guests
        places = [
            self.passes[member].place if member in guests else self.mates_places[member]
            for member in whole.rank_map.members
        ]
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        whole.rank_map.known_hosts = tuple(numbers[place] for place in places)
        for each in (context, whole):
            each.on_wait = partial(self._watch, each.targets, set())
            if not self.without_pickle.isdisjoint(guests):
                each.codec = Codec(False)

    def _watch(self, rank_map: RankMap, watched: set[int], source: int) -> None:
        if source not in watched:
            watched.add(source)
            members = rank_map.members
            self._call(members if source == ANY_SOURCE else [members[source]])

    def _call(self, processes: Sequence[int]) -> None:
        for process in processes:
            if process in self.passes and process not in self.parting:
                peer = self.owner.peer(process)
                if peer.vc is None and peer.gone_error is None:
                    peer.connect()

    def needed(self, but_for: Context | None = None) -> set[int]:
        """The guests that some communicator has or is about to have."""
        self.users = {
            context: guests
            for context, guests in self.users.items()
            if not (context.freed and context.is_idle())
        }
        held = (guests for context, guests in self.users.items() if context is not but_for)
        return set(+self.expected).union(*held)

    def sweep(self) -> None:
        """Forget the guests that are gone, and that no communicator has."""
        for process in self.passes.keys() - self.needed() - self.parting:
            if self._has_ended(process):
                self.forget(process)

    def part_with_idle(self) -> bool:
        """Forget each guest without communicator and vc. True if no other job can call us then."""
        for process in self.passes.keys() - self.needed() - self.parting:
            if self.owner.peer(process).vc is None or self._has_ended(process):
                self.forget(process)
        only_jobs = all(key is tie for key, tie in self.ties.items())
        return only_jobs and not (self.passes or self.needed())

    def forget(self, process: int) -> None:
        """Drop a guest at once, with its vc."""
        owner = self.owner
        self.passes.pop(process, None)
        self.without_pickle.discard(process)
        peer = owner.peers.pop(process, None)
        if peer is not None:
            if not peer.ended:
                peer.dismissed = True
                peer.cut("it was disconnected")
            elif peer.gone_error is None:
                peer.on_notice(True)  # or it would be declared dead in a moment
            # The credit that it has just given back had come on top of the budget.
            owner.peer_table.budget.free -= owner.peer_table.budget.window
        if process in owner.dead:
            owner.dead.remove(process)

    def take_leave(self) -> None:
        """Close ports and names, and call each guest: a vc that opens now begins with farewell."""
        self.parting.clear()
        self._call(list(self.passes))
        for tie in list(self.ties.values()):
            if not tie.holds_up_leave():
                tie.close()

    def let_go(self) -> bool:
        """Whether every guest has been reached or is gone, and no tie holds up the leave."""
        if not all(map(self._has_ended, self.passes)):
            return False
        return not any(tie.holds_up_leave() for tie in self.ties.values())

    def close(self) -> None:
        """End every tie."""
        for tie in list(self.ties.values()):
            tie.close()
