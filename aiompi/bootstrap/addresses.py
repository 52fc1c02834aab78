"""How an address is written, and how to listen on all of a host's."""

import socket
from typing import Any


def name_address(address: Any) -> str:
    """``10.0.0.1:80`` or ``[::1]:80``; any other kind of address as Python writes it."""
    if not isinstance(address, tuple):
        return repr(address)
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def family_of(host: str) -> socket.AddressFamily:
    """The family of a numeric address."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen_everywhere(port: int = 0) -> socket.socket:
    """A listener on every address of this host, of both families if it has both."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("0.0.0.0", port))
