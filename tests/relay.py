"""A TCP relay to a listener of the same test. It keeps what passes, and can change it."""

import contextlib
import socket
import threading

TO_SERVER, TO_CLIENT = 0, 1


class Relay:
    """``seen[direction]`` has the bytes of all connections. ``masks[direction]`` says which to
    change, by their offset in that, and with what to XOR them.
    """

    def __init__(self, target, host="127.0.0.1"):
        self.target = target
        self.listener = socket.create_server((host, 0))
        self.address = self.listener.getsockname()
        self.seen = bytearray(), bytearray()
        self.masks = {}, {}
        self.sockets, self.threads = [], []
        self.start(self.accept)

    def start(self, function, *arguments):
        def run():
            with contextlib.suppress(OSError):
                function(*arguments)

        self.threads.append(thread := threading.Thread(target=run, daemon=True))
        thread.start()

    def accept(self):
        while True:
            self.sockets.append(client := self.listener.accept()[0])
            try:
                self.sockets.append(server := socket.create_connection(self.target))
            except ConnectionRefusedError:  # it does not listen yet
                client.close()
                continue
            for sock in client, server:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.connected(client, server)

    def connected(self, client, server):
        self.start(self.forward, client, server, TO_SERVER)
        self.start(self.forward, server, client, TO_CLIENT)

    def forward(self, source, sink, direction):
        seen = self.seen[direction]
        try:
            while data := bytearray(source.recv(1 << 16)):
                for offset, mask in list(self.masks[direction].items()):
                    if 0 <= offset - len(seen) < len(data):
                        data[offset - len(seen)] ^= mask
                seen += data
                sink.sendall(data)
        finally:
            sink.shutdown(socket.SHUT_WR)

    def change_next(self, direction, offset):
        """Change one bit of the byte that comes ``offset`` bytes from now."""
        self.masks[direction][len(self.seen[direction]) + offset] = 1

    def shows(self, data):
        return any(data in each for each in self.seen)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.threads[0].join()
        for sock in self.sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
        for thread in self.threads:
            thread.join()
        for sock in self.listener, *self.sockets:
            sock.close()


class TerminatingRelay(Relay):
    """Ends TLS on each side with Python's ``ssl``, and passes on what is inside."""

    def __init__(self, target, server_context, client_context, greeting_size):
        self.contexts, self.greeting_size = (server_context, client_context), greeting_size
        self.versions = []
        super().__init__(target)

    def connected(self, client, server):
        self.start(self.terminate, client, server)

    def terminate(self, client, server):
        client.sendall(server.recv(self.greeting_size, socket.MSG_WAITALL))
        server.sendall(client.recv(1))
        with (
            self.contexts[0].wrap_socket(client, server_side=True) as client,
            self.contexts[1].wrap_socket(server) as server,
        ):
            self.sockets += [client, server]
            self.versions += [client.version(), server.version()]
            for source, sink in (client, server), (server, client):
                sink.sendall(data := source.recv(1 << 16))
                self.seen[source is server].extend(data)
