"""Loads ``libfabric.so.1``, and wraps the few functions that it exports."""

import ctypes
import functools
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p

from aiompi._util.syscalls import libc
from aiompi.transports.ofi import abi

SONAME = "libfabric.so.1"
HOOKED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGSEGV, signal.SIGBUS)
SIGACTION_ROOM = 256
DEFAULT_VARIABLES = (
    # Without it, a library that some builds link replaces six signal handlers as it loads.
    "IPATH_NO_BACKTRACE",
    # Without these, a fork can leave a device writing to pages that are now the child's.
    "FI_EFA_FORK_SAFE",
    "CXI_FORK_SAFE",
    "CXI_FORK_SAFE_HP",
)
"""Set to 1 before libfabric is loaded, unless the user has set them."""

Info = POINTER(abi.fi_info)


class FabricError(OSError):
    """libfabric is missing, or it refused a call."""


class Library:
    """One copy of libfabric."""

    def __init__(self, path: str) -> None:
        for name in DEFAULT_VARIABLES:
            os.environ.setdefault(name, "1")
        if os.environ["FI_EFA_FORK_SAFE"] != "0":  # efa also obeys this one, at any value
            os.environ.setdefault("RDMAV_FORK_SAFE", "1")
        try:
            libc.dlopen(os.fsencode(path), os.RTLD_NOW)  # unlike CDLL, this releases the GIL
            self.exports = exports = ctypes.CDLL(path)
            number = exports.fi_version()
        except (OSError, AttributeError) as error:
            raise FabricError(
                f"can't load {path!r} ({error}); install libfabric, or set AIOMPI_LIBFABRIC to "
                f"the path of a {SONAME}"
            ) from None
        self.path = path
        self.release = (number >> 16, number & 0xFFFF)
        self.version = ".".join(map(str, self.release))
        self.api_version = min(number, abi.API_VERSION)
        if number < abi.OLDEST_VERSION:
            raise FabricError(f"{path!r} is libfabric {self.version}; 1.17 or later is needed")
        exports.fi_getinfo.argtypes = [c_uint32, c_char_p, c_char_p, c_uint64, Info, POINTER(Info)]
        exports.fi_dupinfo.argtypes, exports.fi_dupinfo.restype = [Info], Info
        exports.fi_freeinfo.argtypes, exports.fi_freeinfo.restype = [Info], None
        exports.fi_fabric.argtypes = [c_void_p, c_void_p, c_void_p]
        exports.fi_strerror.argtypes, exports.fi_strerror.restype = [c_int], c_char_p
        self.providers = self._list_providers()  # the first query starts them all, slowly

    def _list_providers(self) -> list[str]:
        with self.query(None, None) as found:
            return list(dict.fromkeys(map(provider_of, found)))

    def explain(self, code: int) -> str:
        """What an error number, of either sign, means."""
        return f"{self.exports.fi_strerror(abs(code)).decode()}, error {abs(code)}"

    def check(self, call: str, code: int) -> None:
        """Raise `FabricError` if ``code`` says that ``call`` failed."""
        if code < 0:
            raise FabricError(f"{call} failed: {self.explain(code)}")

    @contextmanager
    def copy(self, info: abi.fi_info | None) -> Iterator[abi.fi_info]:
        """A copy of ``info`` in the library's own memory. For None, empty hints."""
        made = self.exports.fi_dupinfo(info)
        try:
            yield made.contents
        finally:
            self.exports.fi_freeinfo(made)

    @contextmanager
    def query(self, hints: abi.fi_info | None, node: str | None) -> Iterator[list[abi.fi_info]]:
        """The results of ``fi_getinfo`` for ``hints``, best first, at local address ``node``."""
        first = Info()
        source = (node.encode(), None, abi.FI_SOURCE) if node else (None, None, 0)
        code = self.exports.fi_getinfo(self.api_version, *source, hints, first)
        if code != -abi.FI_ENODATA:
            self.check("fi_getinfo", code)
        found = [first.contents] if first else []
        while found and found[-1].next:
            found.append(abi.fi_info.from_address(found[-1].next))
        try:
            yield found
        finally:
            self.exports.fi_freeinfo(first)


@functools.cache
def load(path: str) -> Library:
    """The library at ``path``, or the system's if that is empty. The first call is slow."""
    return Library(os.path.expanduser(path) or SONAME)


def provider_of(info: abi.fi_info) -> str:
    """The name of the provider that ``info`` describes."""
    return ctypes.string_at(info.fabric_attr.contents.prov_name).decode()


@contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    """Restore the signal handlers that a provider replaces when it opens an endpoint."""
    saved = {number: ctypes.create_string_buffer(SIGACTION_ROOM) for number in HOOKED_SIGNALS}
    for number, action in saved.items():
        libc.sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            libc.sigaction(number, action, None)
