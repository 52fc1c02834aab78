"""The name service: a directory with a file for each published name. It needs no server.

The publisher holds a lock on its file, so a name ends with its process, however that ends.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from aiompi._util.coroutine import with_asyncio
from aiompi._util.introspection import entry_point
from aiompi.comm.communicator import COMM_SELF
from aiompi.comm.info import INFO_NULL, Info, hints_of
from aiompi.dynamic.ports import checked_str, parse_port_name, timeout_hint, without_secret
from aiompi.dynamic.remote_processes import RemoteProcesses
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError

LOOKUP_INTERVAL = 0.02


class NameFile:
    """The file for one service name, whether or not the name is published."""

    def __init__(self, service: Any, info: Any, call: str) -> None:
        self.call = call
        self.service = checked_str(service, f"{call}: service_name", ErrorClass.SERVICE)
        self.hints = hints_of(info, f"{call}: info")
        self.remote_processes: RemoteProcesses = RemoteProcesses.of(COMM_SELF._live(), call)
        self.configured = self.remote_processes.owner.settings.name_directory
        default = Path(tempfile.gettempdir(), f"aiompi-names-{os.getuid()}")
        self.directory = Path(self.configured or default).absolute()
        digest = hashlib.sha256(service.encode(errors="surrogatepass")).hexdigest()
        self.path = self.directory / digest
        self.port_name = ""
        self.file: IO[bytes]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the directory against other processes, for a few system calls."""
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            status = self.directory.lstat()
            if not self.configured and (status.st_uid != os.getuid() or status.st_mode & 0o077):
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
        with self._locked():
            return self._read()

    def publish(self, port_name: str) -> None:
        """Create the file, which lasts until `close`."""
        with self._locked(), contextlib.ExitStack() as on_failure:
            if (taken := self._read()) is not None:
                raise MPIError(
                    f"{self.call}: {self.service!r} is published already, "
                    f"for {without_secret(taken)}",
                    ErrorClass.SERVICE,
                )
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            self.file = on_failure.enter_context(open(descriptor, "wb", 0))
            fcntl.flock(self.file, fcntl.LOCK_EX)
            self.file.write(port_name.encode())
            on_failure.pop_all()
        self.port_name = port_name
        self.remote_processes.resources[self.path] = self

    def delays_leave(self) -> bool:
        """Never."""
        return False

    def close(self) -> None:
        """Withdraw the name."""
        del self.remote_processes.resources[self.path]
        with self.file, contextlib.suppress(MPIError), self._locked():
            self.path.unlink()

    def close_in_child(self) -> None:
        """Close a forked child's copy of the locked file."""
        self.file.close()


@entry_point
async def Publish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    """Publish a port under a name, so that the same user's jobs can find it with `Lookup_name`.

    The name is visible on this host. For several hosts, set ``AIOMPI_NAME_DIRECTORY`` to a
    directory on a shared file system that supports ``flock``. The name lasts until
    `Unpublish_name`, or until this rank leaves or dies.

    Args:
        service_name: Any str.
        port_name: What `Open_port` returned.
        info: Is ignored.

    Raises:
        MPIError: Of class ``ERR_SERVICE``, if the name is taken or the directory can't be used.

    If cancelled, nothing is published.
    """
    name_file = NameFile(service_name, info, "Publish_name")
    parse_port_name(port_name, "Publish_name")
    await name_file.remote_processes.owner.engine.yield_if_due()
    name_file.publish(port_name.strip())


@entry_point
async def Unpublish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    """Withdraw a name that this rank has published.

    Args:
        service_name: The name that was given to `Publish_name`.
        port_name: The port that was given to `Publish_name`.
        info: Is ignored.

    Raises:
        ValueError: Of class ``ERR_SERVICE``, if this rank has not published that name for
            that port.

    If cancelled, the name stays published.
    """
    name_file = NameFile(service_name, info, "Unpublish_name")
    port_name = checked_str(port_name, "Unpublish_name: port_name", ErrorClass.PORT).strip()
    await name_file.remote_processes.owner.engine.yield_if_due()
    published = name_file.remote_processes.resources.get(name_file.path)
    if not isinstance(published, NameFile) or published.port_name != port_name:
        raise ArgumentValueError(
            f"Unpublish_name: this rank has not published {service_name!r} "
            f"for {without_secret(port_name)}",
            ErrorClass.SERVICE,
        )
    published.close()


@entry_point
async def Lookup_name(service_name: str, info: Info = INFO_NULL) -> str:
    """Find the port that was published under a name.

    Args:
        service_name: The name that was given to `Publish_name`.
        info: May have a ``timeout``: the seconds to wait for the name to appear. The default is 0.

    Returns:
        The port's name, for `Intracomm.Connect`.

    Raises:
        MPIError: Of class ``ERR_NAME``, if no running job has published the name.

    If cancelled, it only stops waiting.
    """
    name_file = NameFile(service_name, info, "Lookup_name")
    await name_file.remote_processes.owner.engine.yield_if_due()
    deadline = time.monotonic() + (timeout_hint(name_file.hints, "Lookup_name") or 0)
    while (port_name := name_file.look_up()) is None:
        if time.monotonic() >= deadline:
            raise MPIError(
                f"Lookup_name: no running job has published {service_name!r} "
                f"in {name_file.directory}",
                ErrorClass.NAME,
            )
        await with_asyncio(asyncio.sleep(LOOKUP_INTERVAL))
    return port_name
