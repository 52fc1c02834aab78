"""A third party's transport, as short as one can be: frames on a UNIX stream socket."""

import os
import socket
from selectors import EVENT_READ, EVENT_WRITE

from aiompi.leaf.memory import Span
from aiompi.transports.sockets import SocketConnection, SocketTransport
from aiompi.transports.table import HEADER_SIZE

PREFIX_SIZE = HEADER_SIZE + 4


class UnixConnection(SocketConnection):
    unread = b""
    written = 0


class UnixTransport(SocketTransport):
    def listen(self):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(b"\0unix-transport-" + os.urandom(8).hex().encode())
        return listener

    def get_business_card(self):
        return {"address": self.connection_manager.listener.getsockname()}

    def reaches(self, card):
        return True

    def address(self, card):
        return socket.AF_UNIX, card["address"]

    def new_connection(self, link):
        return UnixConnection(link)

    def send(self, vc, header, payload, offset, nbytes):
        frame = header.read(0, HEADER_SIZE) + nbytes.to_bytes(4) + payload.read(offset, nbytes)
        try:
            vc.written += vc.sock.send(frame[vc.written :])
        except BlockingIOError:
            pass
        except OSError as error:
            self.retry(vc, error, vc.link.writable)  # if it is broken, reading finds that
            return False
        taken = vc.written == len(frame)
        if taken:
            vc.written = 0
        else:
            self.watch(vc, EVENT_READ | EVENT_WRITE)
        vc.partly_sent = vc.written > 0
        return taken

    def watch(self, vc, events):
        self.selector.modify(vc.sock, events, self.selector.get_key(vc.sock).data)

    def poll(self, what):
        return self.select()

    def ready(self, vc, events):
        if events & EVENT_READ:
            self.read(vc)
        if events & EVENT_WRITE and vc.open:
            self.watch(vc, EVENT_READ)
            vc.link.writable()

    def read(self, vc):
        try:
            data = vc.sock.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            self.end(vc, "its connection closed")
        vc.unread += data
        while vc.open and len(vc.unread) >= PREFIX_SIZE:
            end = PREFIX_SIZE + int.from_bytes(vc.unread[HEADER_SIZE:PREFIX_SIZE])
            if len(vc.unread) < end:
                break
            frame, vc.unread = Span(vc.unread[:end]), vc.unread[end:]
            vc.link.deliver(frame, frame, PREFIX_SIZE, end - PREFIX_SIZE)
