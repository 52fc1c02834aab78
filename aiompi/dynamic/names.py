"""The name service: a directory with a file for each published name. It needs no server.

The publisher holds a lock on its file, so a name ends with its process, however that ends.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from aiompi.comm.communicator import COMM_SELF
from aiompi.comm.info import INFO_NULL, Info, hints_of
from aiompi.dynamic.ports import parse, shown
from aiompi.dynamic.remote_processes import RemoteProcesses
from aiompi.dynamic.setup import text, time_limit
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError

LOOKUP_INTERVAL = 0.02


class NameFile:
    """The place of one service's name, whether or not it is published."""

    def __init__(self, service: Any, info: Any, call: str) -> None:
        self.call = call
        self.service = text(service, f"{call}: service_name", ErrorClass.SERVICE)
        self.hints = hints_of(info, f"{call}: info")
        self.guests: RemoteProcesses = RemoteProcesses.of(COMM_SELF._live(), call)
        self.chosen = self.guests.owner.settings.name_directory
        default = Path(tempfile.gettempdir(), f"aiompi-names-{os.getuid()}")
        self.directory = Path(self.chosen or default).absolute()
        digest = hashlib.sha256(service.encode(errors="surrogatepass")).hexdigest()
        self.path = self.directory / digest
        self.port_name = ""
        self.file: IO[bytes]

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep other processes out of the directory, for a few system calls."""
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            status = self.directory.lstat()
            if not self.chosen and (status.st_uid != os.getuid() or status.st_mode & 0o077):
                raise PermissionError("other users have access to it")
            with open(self.directory / "lock", "ab") as guard:
                fcntl.flock(guard, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise MPIError(
                f"{self.call}: can't keep names in {self.directory}: {error}; set "
                "AIOMPI_NAME_DIRECTORY to a directory of your own",
                ErrorClass.SERVICE,
            ) from None

    def _read(self) -> str | None:
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read().decode(errors="replace")
            self.path.unlink()  # its publisher has died
        return None

    def look_up(self) -> str | None:
        """The port's name, if a live process has published one."""
        with self._alone():
            return self._read()

    def publish(self, port_name: str) -> None:
        """Make the entry, which lasts until `close`."""
        with self._alone(), contextlib.ExitStack() as unless_made:
            if (taken := self._read()) is not None:
                raise MPIError(
                    f"{self.call}: {self.service!r} is published already, for {shown(taken)}",
                    ErrorClass.SERVICE,
                )
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            self.file = unless_made.enter_context(open(descriptor, "wb", 0))
            fcntl.flock(self.file, fcntl.LOCK_EX)
            self.file.write(port_name.encode())
            unless_made.pop_all()
        self.port_name = port_name
        self.guests.resources[self.path] = self

    def delays_leave(self) -> bool:
        """Never."""
        return False

    def close(self) -> None:
        """Withdraw the name."""
        del self.guests.resources[self.path]
        with self.file, contextlib.suppress(MPIError), self._alone():
            self.path.unlink()

    def close_in_child(self) -> None:
        """Close a forked child's share in the lock."""
        self.file.close()


async def Publish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    """Let this user's jobs find a port by a name, until it is unpublished or this rank is gone.

    A name that is taken raises an `MPIError` of class ``ERR_SERVICE``.
    """
    entry = NameFile(service_name, info, "Publish_name")
    parse(port_name, "Publish_name")
    await entry.guests.owner.engine.yield_if_due()
    entry.publish(port_name.strip())


async def Unpublish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    """Withdraw a name that this rank has published for this port."""
    entry = NameFile(service_name, info, "Unpublish_name")
    port_name = text(port_name, "Unpublish_name: port_name", ErrorClass.PORT).strip()
    await entry.guests.owner.engine.yield_if_due()
    published = entry.guests.resources.get(entry.path)
    if not isinstance(published, NameFile) or published.port_name != port_name:
        raise ArgumentValueError(
            f"Unpublish_name: this rank has not published {service_name!r} for {shown(port_name)}",
            ErrorClass.SERVICE,
        )
    published.close()


async def Lookup_name(service_name: str, info: Info = INFO_NULL) -> str:
    """The port that was published under a name, or an `MPIError` of class ``ERR_NAME``.

    With a ``timeout`` in ``info``, it waits that many seconds for the name to appear.
    """
    entry = NameFile(service_name, info, "Lookup_name")
    await entry.guests.owner.engine.yield_if_due()
    loop = asyncio.get_running_loop()
    deadline = loop.time() + (time_limit(entry.hints, "Lookup_name") or 0)
    while (port_name := entry.look_up()) is None:
        if loop.time() >= deadline:
            raise MPIError(
                f"Lookup_name: no running job has published {service_name!r} in {entry.directory}",
                ErrorClass.NAME,
            )
        await asyncio.sleep(LOOKUP_INTERVAL)
    return port_name
