"""The bootstrap under a launcher that speaks PMIx: Open MPI's, or ``srun --mpi=pmix``.

The library's thread does not survive a fork, so a process that has disowned it calls nothing.
"""

import asyncio
import atexit
import contextlib
import ctypes
import glob
import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

from aiompi._util.syscalls import libc
from aiompi.bootstrap.base import SECRET_SIZE, FenceBootstrap, in_background
from aiompi.bootstrap.environment import JobEnvironment
from aiompi.bootstrap.exit import exit_status, let_output_arrive
from aiompi.config import Settings
from aiompi.errors import MPIError

SONAME = "libpmix.so.2"
WILDCARD = 0xFFFFFFFE
"""The rank under which PMIx keeps the attributes of the whole job."""
GLOBAL_SCOPE = 3
BOOL, STRING, UINT32, BYTE_OBJECT = 1, 3, 14, 27


class _Proc(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Bytes(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("size", ctypes.c_size_t))


class _Payload(ctypes.Union):
    _fields_ = (
        ("flag", ctypes.c_bool),
        ("string", ctypes.c_void_p),
        ("uint32", ctypes.c_uint32),
        ("bytes", _Bytes),
        ("widest", ctypes.c_void_p * 3),
    )


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("data", _Payload))


class _Info(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 512), ("flags", ctypes.c_uint32), ("value", _Value))


def candidates() -> Iterator[str]:
    """Where the library may be. The launcher's own comes first: it is sure to match."""
    if prefix := os.environ.get("PMIX_PREFIX"):
        for folder in ("lib*", "lib*/openmpi"):
            yield from glob.glob(os.path.join(glob.escape(prefix), folder, SONAME))
    # The daemon that started us has it loaded, wherever it was installed.
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/maps", "rb") as maps:
        paths = (os.fsdecode(line.split(maxsplit=5)[-1].strip()) for line in maps)
        yield from {path for path in paths if os.path.basename(path).startswith(SONAME)}
    yield SONAME


def _load(named: str) -> ctypes.CDLL:
    problems = []
    for path in [named] if named else candidates():
        try:
            library = ctypes.CDLL(path)
            library.PMIx_Error_string.restype = ctypes.c_char_p
        except (OSError, AttributeError) as error:
            problems.append(str(error))
        else:
            return library
    raise MPIError(
        f"the launcher offers PMIx, but its library can't be loaded ({'; '.join(problems)}): "
        "name it in AIOMPI_LIBPMIX, or use a launcher with PMI-1, such as srun --mpi=pmi2"
    )


class PmixClient:
    """This process's connection to the PMIx server. ``path`` may name the library."""

    def __init__(self, path: str) -> None:
        self._library = _load(path)
        self._own = _Proc()
        self._call("Init", ctypes.byref(self._own), None, ctypes.c_size_t(0))
        self.namespace: str = self._own.namespace.decode(errors="replace")
        self.rank: int = self._own.rank

    def put(self, key: str, value: bytes) -> None:
        """Publish ``value``. Others can read it after the next `fence`."""
        # After a byte of our own, since an empty value is taken for none.
        buffer = ctypes.create_string_buffer(b"." + value, len(value) + 1)
        payload = _Payload(bytes=_Bytes(ctypes.addressof(buffer), len(buffer)))
        self._call("Put", GLOBAL_SCOPE, key.encode(), ctypes.byref(_Value(BYTE_OBJECT, payload)))

    def fence(self) -> None:
        """Wait for every rank, and bring what they have published to this host."""
        collect = _Info(b"pmix.collect", 0, _Value(BOOL, _Payload(flag=True)))
        self._call("Commit")
        self._call("Fence", None, ctypes.c_size_t(0), ctypes.byref(collect), ctypes.c_size_t(1))

    def get(self, rank: int, key: str) -> bytes:
        """What ``rank`` published under ``key``."""
        with self._value(rank, key, BYTE_OBJECT) as data:
            found = ctypes.string_at(data.bytes.address, data.bytes.size)
            libc.free(ctypes.c_void_p(data.bytes.address))
        return found[1:]

    def number(self, rank: int, key: str) -> int:
        """An attribute that the launcher has set, as a number."""
        with self._value(rank, key, UINT32) as data:
            return int(data.uint32)

    def text(self, rank: int, key: str) -> str:
        """An attribute that the launcher has set, as a string."""
        with self._value(rank, key, STRING) as data:
            found = ctypes.string_at(data.string)
            libc.free(ctypes.c_void_p(data.string))
        return found.decode(errors="replace")

    def abort(self, status: int, reason: str) -> None:
        """Ask the launcher to end the job."""
        self._call("Abort", status, reason.encode(), None, ctypes.c_size_t(0))

    def finalize(self) -> None:
        """Tell the launcher that this process's exit is intended."""
        self._call("Finalize", None, ctypes.c_size_t(0))

    @contextlib.contextmanager
    def _value(self, rank: int, key: str, kind: int) -> Iterator[_Payload]:
        owner, found = ctypes.byref(_Proc(self._own.namespace, rank)), ctypes.POINTER(_Value)()
        arguments = (owner, key.encode(), None, ctypes.c_size_t(0), ctypes.byref(found))
        self._call("Get", *arguments, subject=f" of {key} for rank {rank}")
        try:
            if found.contents.type != kind:
                raise MPIError(f"PMIx gave {key} as type {found.contents.type}, not {kind}")
            yield found.contents.data
        finally:
            libc.free(found)

    def _call(self, name: str, *arguments: Any, subject: str = "") -> None:
        if status := getattr(self._library, f"PMIx_{name}")(*arguments):
            reason = self._library.PMIx_Error_string(status).decode()
            hint = "; AIOMPI_LIBPMIX can name the launcher's own library" if name == "Init" else ""
            raise MPIError(f"PMIx_{name}{subject} failed: {reason}{hint}")


HOST_KEY = "aiompi-host"


class PmixBootstrap(FenceBootstrap):
    """A rank that a PMIx server knows."""

    def __init__(self, job_env: JobEnvironment) -> None:
        self._client = client = PmixClient(Settings.from_environment().libpmix)
        self.job, self.rank = client.namespace, client.rank
        self.size = client.number(WILDCARD, "pmix.job.size")
        neighbours = [int(rank) for rank in client.text(WILDCARD, "pmix.lpeers").split(",")]
        self.local_size = len(neighbours)
        # Slurm tells a rank nothing of where those on other hosts are.
        client.put(HOST_KEY, str(min(neighbours)).encode())
        self._fence: Future[None] | None = None
        atexit.register(self._at_exit)

    def appnum(self) -> int:
        with contextlib.suppress(MPIError):  # not every server sets it
            return self._client.number(self.rank, "pmix.appnum")
        return 0

    def card(self, rank: int) -> bytes:
        return self._client.get(rank, self._key("card"))

    def host(self, rank: int) -> int:
        return 0 if self.local_size == self.size else int(self._client.get(rank, HOST_KEY))

    def abort(self, status: int) -> NoReturn:
        let_output_arrive()
        with contextlib.suppress(MPIError):
            self._client.abort(exit_status(status), f"rank {self.rank} called Abort({status})")
        os._exit(exit_status(status))

    async def _exchange(self, card: bytes) -> bytes:
        if self._fence is not None:
            # A fence can't be cancelled, so the others began that session without us.
            await asyncio.wrap_future(self._fence)
        self._session += 1
        self._client.put(self._key("card"), card)
        if self.rank == 0:
            self._client.put(self._key("secret"), os.urandom(SECRET_SIZE))
        self._fence = in_background(self._client.fence)
        await asyncio.wrap_future(self._fence)
        self._fence = None
        return self._client.get(0, self._key("secret"))

    def _key(self, name: str) -> str:
        return f"aiompi-{self._session}-{name}"

    def _at_exit(self) -> None:
        if self._disowned:
            return
        with contextlib.suppress(MPIError):
            if status := self._status_at_exit():
                let_output_arrive()
                self._client.abort(status, f"rank {self.rank} failed")
            elif self._fence is None or self._fence.done():
                self._client.finalize()
