"""`RemoteProcesses`: the processes of other jobs that this rank can communicate with.

A remote process is known by its `Credentials`, for as long as some communicator has it as a member.
Two processes of different jobs authenticate with a secret made from both of their keys. A key is a
one-way function of its job's secret, so its holder can't pose as another rank of that job.

No launcher reports the end of a remote process. So a wait for one opens a connection to it, as a
send does. A rank that leaves connects to each of them to send CLOSE; one that is unreachable died.
"""

import functools
import hmac
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgpack

from aiompi.comm.base import simulated_rank
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.context import Context, RankMap
from aiompi.core.context_table import RankExtension
from aiompi.core.rank import Rank
from aiompi.errors import MPIError, UnsupportedError
from aiompi.recovery.closing import Closings
from aiompi.serialization.codec import Codec
from aiompi.transports.table import PeerId
from aiompi.transports.tcp.transport import TcpTransport

LOOPBACK = "127.0.0.1"


class Credentials(NamedTuple):
    """What another job needs to reach a process. Processes with equal ``place`` share a host."""

    job: int
    rank: int
    card: bytes
    key: bytes
    place: str

    @property
    def process(self) -> int:
        """Its process id."""
        return self.job << 32 | self.rank

    def only_on_loopback(self) -> bool:
        """Whether it can't be reached from another host."""
        tcp = msgpack.unpackb(self.card)[2].get("tcp")
        return tcp is not None and tcp["host"] == LOOPBACK

    def at(self, addresses: list[str]) -> "Credentials":
        """The same, for a process that accepts TCP connections at these addresses."""
        *start, cards = msgpack.unpackb(self.card)
        if "tcp" in cards:
            cards["tcp"] |= {"host": addresses[0], "others": addresses[1:]}
        return self._replace(card=msgpack.packb([*start, cards]))


class JobResource(Protocol):
    """Something that is closed when the rank leaves: a port, a published name or a spawned job."""

    def delays_leave(self) -> bool:
        """Whether a rank that leaves without an error must go on waiting for it."""

    def close(self) -> None:
        """End it at once."""

    def close_in_child(self) -> None:
        """After a fork: close the child's copies of its descriptors, and nothing else."""


@functools.cache
def _process_resources() -> dict[object, JobResource]:
    """The resources of this process's rank. A forked child must not keep them open."""
    resources: dict[object, JobResource] = {}

    def close_in_child() -> None:
        while resources:
            resources.popitem()[1].close_in_child()

    os.register_at_fork(after_in_child=close_in_child)
    return resources


class RemoteProcesses(RankExtension):
    """One rank's connections to other jobs. It is created by the first call that needs it."""

    def __init__(self, owner: Rank) -> None:
        self.owner = owner
        self.closings = Closings.of(owner)
        self.credentials: dict[int, Credentials] = {}
        """By process id."""
        self.local_places: dict[int, str] = {}
        """The ``place`` of ranks of this job, by process id."""
        self.addresses: list[str] = []
        """This host's addresses, once `listen_on_network` has added them to loopback."""
        self.without_pickle: set[int] = set()
        self.members: dict[Context, frozenset[int]] = {}
        """The remote members of each context that has any."""
        self.expected: Counter[int] = Counter()
        """The remote members of communicators that are being created."""
        self.disconnecting: set[int] = set()
        """The processes whose connections a ``Disconnect`` may be about to close."""
        self.resources = _process_resources()
        """Ports and published names by name. A spawned job is its own key."""

    @classmethod
    def of(cls, context: Context, call: str) -> "RemoteProcesses":
        """The instance of the rank that owns ``context``. Errors name ``call``."""
        if simulated_rank.get() is not None:
            raise UnsupportedError(f"{call}: a simulation has only one job; use real ranks")
        owner = Rank.of(context)
        found = owner.extension(cls)
        if found is None:
            found = owner.extensions[cls] = owner.connections.other_jobs = cls(owner)
        return found

    def is_remote(self, process: int) -> bool:
        """Whether ``process`` belongs to another job."""
        return process >> 32 != self.owner.identity.job

    def _key_of(self, rank: int) -> bytes:
        return hmac.digest(
            self.owner.connections.secret(), b"key for other jobs %d" % rank, "sha256"
        )

    def _credentials_of(self, process: int) -> Credentials:
        if self.is_remote(process):
            return self.credentials[process]
        owner, connections = self.owner, self.owner.connections
        job, rank = divmod(process, 1 << 32)
        card = connections.card() if process == owner.process else connections.fetch_card(rank)
        shm = msgpack.unpackb(card)[2].get("shm")
        place = shm["place"] if shm else f"{job}/{owner.host_of(process)}"
        found = Credentials(job, rank, card, self._key_of(rank), place)
        return found.at(self.addresses) if self.addresses else found

    def listen_on_network(self) -> None:
        """Let other hosts reach this rank, if its job has so far listened only on loopback.

        The port stays the same. So this rank can give out the new addresses of any rank of its job,
        and that rank starts to listen there when it finds them in its own credentials.
        """
        tcp = self.owner.connections.transports.get("tcp")
        if isinstance(tcp, TcpTransport) and not self.owner.settings.interface:
            try:
                self.addresses = [*tcp.listen_on_network(), LOOPBACK]
            except OSError as error:
                raise MPIError(
                    f"rank {self.owner.identity.rank} can't listen for other hosts: {error}; "
                    "start its job with AIOMPI_INTERFACE=all"
                ) from None

    def export(self, context: Context) -> list[list[Any]]:
        """The credentials of the members of ``context``, as lists that can be sent."""
        return [list(self._credentials_of(member)) for member in context.rank_map.members]

    def card_of(self, peer: PeerId) -> bytes:
        """The business card of a remote process. Raises `MPIError` if it is unknown."""
        found = self.credentials.get(peer.job << 32 | peer.rank)
        if found is None:
            raise MPIError(f"rank {peer.rank} of another job has been disconnected")
        return found.card

    def secret_with(self, peer: PeerId) -> bytes | None:
        """The secret that this rank shares with ``peer``, or None if it is unknown."""
        found = self.credentials.get(peer.job << 32 | peer.rank)
        if found is None:
            return None
        first, second = sorted([found.key, self._key_of(self.owner.identity.rank)])
        return hmac.digest(first, second, "sha256")

    def add(self, exported: Iterable[list[Any]], without_pickle: Iterable[int]) -> None:
        """Store the credentials of all members of a communicator that is being created."""
        self.forget_gone()
        members = list(map(Credentials._make, exported))
        for each in members:
            process = each.process
            if not self.is_remote(process):
                self.local_places[process] = each.place
                continue
            # It may have closed its connection since, or have left its job and joined it again.
            known = self.credentials.get(process)
            if known is not None and self._is_gone(process):
                self.forget(process)
            elif known is not None and known != each:
                if known.at([LOOPBACK]) != each.at([LOOPBACK]):
                    self.forget(process)
                elif each.only_on_loopback():
                    continue  # its other addresses are known already
            self.credentials[process] = each
        self.without_pickle.update(filter(self.is_remote, without_pickle))
        if any(
            each.process == self.owner.process and not each.only_on_loopback() for each in members
        ):
            self.listen_on_network()

    def _is_gone(self, process: int) -> bool:
        peer = self.owner.connections.peers.get(process)
        return peer is not None and (peer.ended or peer.gone_error is not None)

    def on_create(self, context: Context) -> None:
        whole = context.both or context
        remote = frozenset(filter(self.is_remote, whole.rank_map.members))
        if not remote:
            return
        self.members[context] = remote
        places = [
            self.credentials[member].place if member in remote else self.local_places[member]
            for member in whole.rank_map.members
        ]
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        whole.rank_map.known_hosts = tuple(numbers[place] for place in places)
        for each in (context, whole):
            each.on_wait = partial(self._on_wait, each.targets, set())
            if not self.without_pickle.isdisjoint(remote):
                each.codec = Codec(False)
        self.closings.cover(context)

    def on_forget(self, context: Context) -> None:
        self.members.pop(context, None)

    def _on_wait(self, rank_map: RankMap, watched: set[int], source: int) -> None:
        if source not in watched:
            watched.add(source)
            members = rank_map.members
            self._connect(members if source == ANY_SOURCE else [members[source]])

    def _connect(self, processes: Sequence[int]) -> None:
        for process in processes:
            if process in self.credentials and process not in self.disconnecting:
                peer = self.owner.peer(process)
                if peer.vc is None and peer.gone_error is None:
                    peer.connect()

    def needed(self, ignore: Context | None = None) -> set[int]:
        """The remote processes that some communicator has, or is about to have, as members."""
        self.members = {
            context: remote
            for context, remote in self.members.items()
            if not (context.freed and context.is_idle())
        }
        held = (remote for context, remote in self.members.items() if context is not ignore)
        return set(+self.expected).union(*held)

    def _unused(self) -> set[int]:
        return self.credentials.keys() - self.needed() - self.disconnecting

    def forget_gone(self) -> None:
        """Forget the processes that are gone, and that no communicator has."""
        for process in self._unused():
            if self._is_gone(process):
                self.forget(process)

    def disconnect_unused(self) -> bool:
        """Forget each process without communicator and connection.

        Returns True if no other job can connect to this rank after that.
        """
        for process in self._unused():
            if self.owner.peer(process).vc is None or self._is_gone(process):
                self.forget(process)
        only_jobs = all(key is resource for key, resource in self.resources.items())
        return only_jobs and not (self.credentials or self.needed())

    def forget(self, process: int) -> None:
        """Drop a remote process and its connection at once."""
        owner = self.owner
        self.credentials.pop(process, None)
        self.without_pickle.discard(process)
        peer = owner.connections.peers.pop(process, None)
        if peer is not None:
            if not peer.ended:
                peer.dismissed = True
                peer.cut("it was disconnected")
            elif peer.gone_error is None:
                peer.on_notice(True)  # otherwise it would be declared dead in a moment
            # The credit that it has just returned was lent on top of the budget.
            owner.peer_table.budget.free -= owner.peer_table.budget.window
        if process in owner.failures.dead:
            owner.failures.dead.remove(process)

    def on_leave(self) -> None:
        """Close ports and names, and connect to each process in order to send it CLOSE."""
        self.disconnecting.clear()
        self._connect(list(self.credentials))
        for resource in list(self.resources.values()):
            if not resource.delays_leave():
                resource.close()

    def delays_leave(self) -> bool:
        if not all(map(self._is_gone, self.credentials)):
            return True
        return any(resource.delays_leave() for resource in self.resources.values())

    def close(self) -> None:
        for resource in list(self.resources.values()):
            resource.close()


def export_credentials(context: Context, call: str) -> list[list[Any]]:
    """`RemoteProcesses.export`, for ``Create_intercomm``."""
    return RemoteProcesses.of(context, call).export(context)


def import_credentials(
    context: Context, call: str, exported: list[list[Any]], without_pickle: Iterable[int]
) -> None:
    """`RemoteProcesses.add`, for ``Create_intercomm``."""
    RemoteProcesses.of(context, call).add(exported, without_pickle)
