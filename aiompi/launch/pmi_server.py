"""The PMI-1 server of one job: a key-value store and a barrier. No I/O.

Every request but the barrier is answered at once. A barrier is answered when all ranks are in
it, when its caller cancels it, or when some rank has ended, so nobody waits in vain.

This server adds two things to PMI-1. A barrier that can never complete is answered with ``rc=1``
and the ranks that ``exited``, ``died`` or are ``absent``. And ``cmd=barrier_cancel``, which has no
reply of its own, makes the server answer an open barrier with ``rc=1``.
"""

import re
from collections.abc import Callable

from aiompi.bootstrap.pmi import MAPPING_KEY, decode_pmi, encode_pmi
from aiompi.launch.key_store import KeyStore

MAXES = {"kvsname_max": 256, "keylen_max": 64, "vallen_max": 1024}
PUT_REPLY = encode_pmi("put_result", rc=0)


def fixed_replies(name: str, size: int) -> dict[str, bytes]:
    """The replies that are the same for every rank of a job, by command."""
    return {
        "init": encode_pmi("response_to_init", pmi_version=1, pmi_subversion=1, rc=0),
        "get_maxes": encode_pmi("maxes", rc=0, **MAXES),
        "get_my_kvsname": encode_pmi("my_kvsname", rc=0, kvsname=name),
        "get_universe_size": encode_pmi("universe_size", rc=0, size=size),
    }


def get_reply(value: str | None) -> bytes:
    """The reply to a ``get`` that has found ``value``."""
    if value is None:
        return encode_pmi("get_result", rc=1, msg="no_such_key")
    return encode_pmi("get_result", rc=0, value=value)


class PmiServer:
    """Answers ranks through ``send(rank, line)``."""

    def __init__(
        self,
        name: str,
        size: int,
        send: Callable[[int, bytes], None],
        on_barrier: Callable[[], None],
        on_abort: Callable[[int, int], None],
        appnum: Callable[[int], int] = lambda rank: 0,
    ) -> None:
        self.name = name
        self.store = KeyStore()
        self.waiting: set[int] = set()
        """The ranks that are in the barrier."""
        self._size = size
        self._send = send
        self._on_barrier = on_barrier
        self._on_abort = on_abort
        self._appnum = appnum
        self._ended: dict[str, list[int]] = {}
        self._fixed_replies = fixed_replies(name, size)

    def handle(self, rank: int, line: bytes) -> None:
        """Act on one line from ``rank``."""
        match decode_pmi(line):
            case {"cmd": command} if command in self._fixed_replies:
                self._send(rank, self._fixed_replies[command])
            case {"cmd": "get_appnum"}:
                self._send(rank, encode_pmi("appnum", rc=0, appnum=self._appnum(rank)))
            case {"cmd": "put", "key": key, "value": value}:
                self.store.put(key, value)
                self._send(rank, PUT_REPLY)
            case {"cmd": "get"} as request:
                self._send(rank, get_reply(self.store.values.get(request.get("key", ""))))
            case {"cmd": "finalize"}:
                self._send(rank, encode_pmi("finalize_ack", rc=0))
            case {"cmd": "barrier_in"}:
                self.waiting.add(rank)
                self._settle_barrier()
            case {"cmd": "barrier_cancel"}:
                if rank in self.waiting:
                    self.waiting.remove(rank)
                    self._send(rank, encode_pmi("barrier_out", rc=1, msg="cancelled"))
            case {"cmd": "abort", "exitcode": code} if re.fullmatch("-?[0-9]{1,20}", code):
                self._on_abort(rank, int(code))
            case _:
                self._send(rank, encode_pmi("error", rc=1, msg="bad_request"))

    def publish_mapping(self, mapping: str) -> None:
        """Tell the ranks that ask which host each is on."""
        self.store.put(MAPPING_KEY, mapping)

    def end(self, rank: int, *, died: bool) -> None:
        """Note that ``rank`` will enter no more barriers."""
        self._ended.setdefault("died" if died else "exited", []).append(rank)
        self._settle_barrier()

    def give_up(self, ranks: list[int]) -> None:
        """Note that ``ranks`` have not come, and are no longer waited for."""
        self._ended["absent"] = ranks
        self._settle_barrier()

    def _settle_barrier(self) -> None:
        if self._ended:
            # A few names are enough, and the line has to stay short.
            ended = {how: ",".join(map(str, ranks[:16])) for how, ranks in self._ended.items()}
            reply = encode_pmi("barrier_out", rc=1, **ended)
        elif len(self.waiting) == self._size:
            reply = encode_pmi("barrier_out", rc=0)
            self._on_barrier()
        else:
            return
        released, self.waiting = self.waiting, set()
        for rank in released:
            self._send(rank, reply)
